"""The policies that start conversations, or give the model tools of their own.

A history's opening is what comes before the first reply: the system prompt and the task. A handover
is a summary that stands in for the turns so far. A policy keeps its cut in `state["upto"]`, as the
origin (the index in the whole history) of the last message dropped.

The first line of a policy's docstring is shown to users, and a tool's docstring is sent to the
model.
"""

import json
from typing import Any

from rig.core.messages import Message
from rig.policies.edits import at_least
from rig.policies.history import Branch, History
from rig.policies.summary import HAND_OVER, NOTES_TITLE, ask_for_summary

BRIEF = (
    "Another agent works on this task. It said:\n{said}\nIt ran:\n{command}\nThe result:\n{result}"
)
NOTES = (
    "Notes on the work so far:\n{}\nYou are number {} of {} who go on from here. Find your own way."
)


def subagent(
    history: History, over: int = 4000, length: int = 300, calls: int = 6
) -> list[Message]:
    """Leave bulky steps to a fresh context, which returns a report of `length` tokens at most.

    An observation of more than `over` characters always goes there. The model also gets a tool to
    hand work over, and the fresh context may make up to `calls` calls for it.
    """
    at_least(1, over=over, length=length, calls=calls)
    opening = _opening(history)

    def delegate(task: str) -> str:
        """Give a task that takes much reading to a helper, which has your shell and knows nothing
        else. Only its short report comes back."""
        system = [message for message in opening if message["role"] == "system"]
        asked = [*system, {"role": "user", "content": task}]
        return history.start(asked, calls=calls, report_tokens=length).report

    if history.has_agent:
        history.offer(delegate)
    messages = list(history)
    reports = history.state
    bulky_results = [i for i in history.observations if len(history[i]["content"]) > over]
    for i in bulky_results:
        origin = history.origin(i)
        if origin not in reports:
            helper = history.start([*opening, _brief(history, i)], report_tokens=length)
            reports[origin] = helper.report
        report = reports[origin]
        # An empty report would hide the result and give nothing in its place.
        if report.strip():
            messages[i] = {**messages[i], "content": f"A helper read the result:\n{report}"}
    return messages


def _brief(history: History, observation: int) -> Message:
    """Return the message that shows a helper one result, with the reply that led to it."""
    turn = max((turn for turn in history.turns if turn < observation), default=0)
    text = BRIEF.format(
        said=history[turn]["content"],
        command=history.actions[observation].command,
        result=history[observation]["content"],
    )
    return {"role": "user", "content": text}


def _opening(history: History) -> list[Message]:
    return history[: min(history.turns, default=len(history))]


def _since_cut(history: History, opening_length: int) -> list[Message]:
    """Return the messages that follow both the opening and the policy's last cut."""
    last_dropped = history.state.get("upto", 0)
    after_opening = range(opening_length, len(history))
    return [history[i] for i in after_opening if history.origin(i) > last_dropped]


def _count_turns(messages: list[Message]) -> int:
    """Count the model's replies, by which `fork` and `split` know when they are due."""
    return sum(message["role"] == "assistant" for message in messages)


def fork(
    history: History,
    every: int = 8,
    ways: int = 3,
    horizon: int = 4,
    length: int = 500,
    check: str = "! git diff --quiet HEAD",
) -> list[Message]:
    """After `every` turns, try `ways` fresh contexts for `horizon` calls each, and keep the best.

    Each starts from notes of `length` tokens, on a copy of the workspace. The best is one in which
    the shell command `check` succeeds. A tie goes to one that has finished the task.
    """
    at_least(1, every=every, ways=ways, horizon=horizon, length=length)
    if not history:
        return history
    history.need_agent("a copy of the workspace")
    state = history.state
    opening = _opening(history)
    recent = _since_cut(history, len(opening))
    prompt = [*opening, *state.get("notes", []), *recent]
    # The turns of the branch that was kept do not count towards the next fork.
    extra_turns = state.get("extra_turns", 0)
    if _count_turns(recent) < every + extra_turns:
        return prompt
    handover = ask_for_summary(history, prompt, HAND_OVER, length)
    if not handover:  # The conversation goes on, and the model is asked again later.
        state["extra_turns"] = extra_turns + every
        return prompt
    branches = []
    for way in range(1, ways + 1):
        notes = {"role": "user", "content": NOTES.format(handover, way, ways)}
        branches.append(history.start([*opening, notes], "fork", horizon, copy=True, check=check))
    best = max(branches, key=_score)
    history.keep(best)
    state["notes"] = [best.messages[len(opening)]]
    state["upto"] = history.origin(len(history) - 1)
    state["extra_turns"] = _count_turns(best.messages)
    return prompt  # This is not sent: after `keep`, the policy is called again.


def _score(branch: Branch) -> tuple[bool, bool]:
    """Rank a branch by whether it passed its check, and then by whether it has submitted."""
    passed = branch.check is None or not branch.check.exit_status
    return passed, branch.submitted


def split(history: History, every: int = 10, length: int = 500) -> list[Message]:
    """After `every` calls, begin a new conversation with the task and the old one's handover.

    The handover is a note of `length` tokens, which the model writes.
    """
    at_least(1, every=every, length=length)
    state = history.state
    opening = _opening(history)
    recent = _since_cut(history, len(opening))
    prompt = [*opening, *state.get("notes", []), *recent]
    calls_made = _count_turns(recent)
    if calls_made < state.get("due", every):
        return prompt
    handover = ask_for_summary(history, prompt, HAND_OVER, length)
    if not handover:  # The conversation goes on, and the model is asked again later.
        state["due"] = calls_made + every
        return prompt
    notes = [{"role": "user", "content": f"{NOTES_TITLE}\n{handover}"}]
    state.update(notes=notes, upto=history.origin(len(history) - 1), due=every)
    history.new_conversation()
    return [*opening, *notes]


def self_forget(history: History) -> list[Message]:
    """Give the model a tool to drop or summarize its earlier turns, when it chooses."""
    if not history:
        return history
    turns = history.turns
    state = history.state

    def forget(summary: str = "", keep: int = 0) -> str:
        """Drop your earlier turns from your context, all but the last `keep`. The task stays.
        Use it when they have become long and you are done with them. Write all that you will
        still need, from earlier summaries too, in `summary`."""
        # The summary needs no place of its own: it stays in this call, which comes after the cut.
        dropped = max(0, len(turns) - max(0, keep))
        if dropped:
            first_kept = turns[dropped] if dropped < len(turns) else len(history)
            state["upto"] = max(state.get("upto", 0), history.origin(first_kept - 1))
        return f"Your first {dropped} turns are dropped."

    history.offer(forget)
    opening = _opening(history)
    return [*opening, *_since_cut(history, len(opening))]


def fold_tools(history: History, at: str = "head") -> list[Message]:
    """Send only a tool's name until it is first used, and from then on its definition too.

    With `at` set to head, the definition goes before all messages, as is usual. With end, it
    follows the tool's first result.
    """
    if at not in ("head", "end"):
        raise ValueError("at is head or end")
    definitions = {tool.get("function", tool)["name"]: tool for tool in history.tools}
    messages = list(history)
    last_turn = max(history.turns, default=0)
    used = set()
    for i in history.observations:
        name = history.actions[i].tool
        if name not in definitions or name in used:
            continue
        used.add(name)
        # Only a result that is new in this call unfolds its tool now.
        if i > last_turn:
            history.mark("a tool's unfolding")
        if at == "end":
            text = f"{history[i]['content']}\n\nThis tool: {json.dumps(definitions[name])}"
            messages[i] = {**messages[i], "content": text}
    unfolded = used if at == "head" else set()
    history.tools = [
        definition if name in unfolded else _folded(name)
        for name, definition in definitions.items()
    ]
    return messages


def _folded(name: str) -> dict[str, Any]:
    """Return a tool definition that holds nothing but the name.

    It stands in for a tool that has not been used yet, whose full definition costs tokens at every
    call.
    """
    no_parameters = {"type": "object", "properties": {}}
    function = {"name": name, "description": "", "parameters": no_parameters}
    return {"type": "function", "function": function}
