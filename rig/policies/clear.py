from rig.core.messages import Message
from rig.policies import edits
from rig.policies.history import History

CLEARED = "[This tool result was cleared.]"


def clear(
    history: History, trigger: int = 100_000, keep: int = 3, at_least: int = 0
) -> list[Message]:
    """Past `trigger` tokens, clear all results but the last `keep`, if that frees `at_least`."""
    edits.at_least(0, trigger=trigger, keep=keep, at_least=at_least)

    def cleared_before(cut: int) -> list[Message]:
        messages = list(history)
        for i in (i for i in history.observations if history.origin(i) < cut):
            messages[i] = {**messages[i], "content": CLEARED}
        return messages

    now = cleared_before(history.state.get("cut", 0))
    old = history.observations[: max(0, len(history.observations) - keep)]
    size = sum(map(history.tokens, now))
    if not old or size <= trigger:
        return now
    then = cleared_before(cut := history.origin(old[-1]) + 1)
    if size - sum(map(history.tokens, then)) < max(at_least, 1):
        return now
    history.state["cut"] = cut
    return then
