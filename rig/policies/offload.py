from rig.core.messages import Message
from rig.policies.edits import at_least
from rig.policies.history import History


def offload(history: History, over: int = 2000, preview: int = 500) -> list[Message]:
    """Move an observation of more than `over` characters to a file, and show its path and start."""
    at_least(0, preview=preview)
    at_least(preview, over=over)
    messages, paths = list(history), history.state
    for i in history.observations:
        text, action, key = messages[i]["content"], history.actions[i], history.origin(i)
        # What the agent reads back from such a file it must get to see.
        if len(text) <= over or "offloaded-" in action.command:
            continue
        if key not in paths:
            paths[key] = history.save(f"offloaded-{key}.txt", action.output)
        note = f"\n[{len(action.output.splitlines())} lines in all. Read them in {paths[key]}]"
        messages[i] = {**messages[i], "content": text[:preview] + note}
    return messages
