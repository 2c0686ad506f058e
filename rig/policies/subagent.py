from rig.core.messages import Message
from rig.policies.edits import at_least
from rig.policies.history import History

BRIEF = (
    "Another agent works on this task. It said:\n{said}\nIt ran:\n{command}\nThe result:\n{result}"
)


def subagent(
    history: History, over: int = 4000, length: int = 300, calls: int = 6
) -> list[Message]:
    """Leave bulky steps to a fresh context, which returns a report of `length` tokens at most.

    The model may hand work over itself. A result of `over` characters is handed over in any case.
    """
    at_least(1, over=over, length=length, calls=calls)
    opening = history[: min(history.turns, default=len(history))]

    def delegate(task: str) -> str:
        """Give a task that takes much reading to a helper, which has your shell and knows nothing
        else. Only its short report comes back."""
        system = [message for message in opening if message["role"] == "system"]
        asked = [*system, {"role": "user", "content": task}]
        return history.start(asked, calls=calls, report_tokens=length).report

    if history.has_agent:
        history.offer(delegate)
    messages, reports = list(history), history.state
    for i in (i for i in history.observations if len(history[i]["content"]) > over):
        if (key := history.origin(i)) not in reports:
            said = history[max((t for t in history.turns if t < i), default=0)]["content"]
            command, result = history.actions[i].command, history[i]["content"]
            brief = {
                "role": "user",
                "content": BRIEF.format(said=said, command=command, result=result),
            }
            reports[key] = history.start([*opening, brief], report_tokens=length).report
        if reports[key].strip():
            messages[i] = {**messages[i], "content": f"A helper read the result:\n{reports[key]}"}
    return messages
