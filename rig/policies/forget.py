from rig.core.messages import Message
from rig.policies.edits import at_least, prose_and_command
from rig.policies.history import History

SCOPES = ("reasoning", "output", "both")


def forget(
    history: History, scope: str = "both", unit: str = "tokens", amount: int = 50, delay: int = 0
) -> list[Message]:
    """Delete `amount` percent of the `unit` (scope: `scope`), sparing the last `delay` turns."""
    if scope not in SCOPES:
        raise ValueError(f"scope is {' or '.join(SCOPES)}")
    if unit not in ("tokens", "turns"):
        raise ValueError("unit is tokens or turns")
    if not 0 < amount <= 100:
        raise ValueError("amount is a percentage from 1 to 100")
    at_least(0, delay=delay)
    messages, turns = list(history), history.turns
    ends = [*turns[1:], len(history)]
    for number in range(len(turns) - delay):
        kept = 1 - amount / 100
        if unit == "turns":  # spread evenly, so that a turn's fate never changes
            if (number + 1) * amount // 100 == number * amount // 100:
                continue
            kept = 0
        if scope != "output":
            messages[turns[number]] = _less_said(history, messages[turns[number]], kept)
        for i in range(turns[number], ends[number]) if scope != "reasoning" else ():
            if i in history.actions:
                text = history.shorten(messages[i]["content"], kept)
                messages[i] = {**messages[i], "content": text or "(deleted)"}
    return messages


def _less_said(history: History, reply: Message, kept: float) -> Message:
    """Reasoning is the assistant's thinking and prose, and never its commands."""
    prose, command = prose_and_command(reply)
    shorter = {**reply, "content": history.shorten(prose, kept) + command}
    if reply.get("reasoning"):
        shorter["reasoning"] = history.shorten(reply["reasoning"], kept)
    return shorter
