from rig.core.messages import Message
from rig.policies.edits import at_least
from rig.policies.history import History

SUMMARIZE = "Summarize the work so far: what was tried, what was found and what is left to do."
EXACT = " Keep every path, identifier, number and error message exactly as it appeared."
HAND_OVER = (
    "Someone who has only the task will now take over. Write handover notes: what you changed, "
    "what you know, and the next steps."
)


def summary(
    history: History, trigger: int = 16_000, keep: int = 2, length: int = 500, exact: bool = False
) -> list[Message]:
    """Past `trigger` tokens, let the model summarize all turns but the last `keep`."""
    request = SUMMARIZE + (EXACT if exact else "")
    return _condensed(history, trigger, keep, length, request, "A summary of the earlier work:")


def reset(history: History, trigger: int = 16_000, length: int = 500) -> list[Message]:
    """Past `trigger` tokens, start afresh with the task and the agent's handover notes."""
    return _condensed(history, trigger, 0, length, HAND_OVER, "Notes on the work so far:")


def _condensed(
    history: History, trigger: int, keep: int, length: int, request: str, title: str
) -> list[Message]:
    at_least(0, trigger=trigger, keep=keep)
    at_least(1, length=length)
    if not (turns := history.turns):
        return history
    state, opening = history.state, history[: turns[0]]
    since = [i for i in range(turns[0], len(history)) if history.origin(i) > state.get("upto", -1)]
    start = since[0] if since else len(history)
    now: list[Message] = opening + state.get("notes", []) + history[start:]
    end = turns[-min(keep, len(turns))] if keep else len(history)
    # A summary that is longer than what it replaces would be asked for again at every call.
    worth_it = sum(map(history.tokens, history[start:end])) > length
    if not worth_it or (size := sum(map(history.tokens, now))) <= state.get("until", trigger):
        return now
    # The request ends the prompt that the engine has cached, so only the request is new to it.
    text = history.ask([*now, {"role": "user", "content": request}], length)
    if not text.strip():  # the history stays, and the model is asked again once it has grown
        state["until"] = size * 1.25
        return now
    state["until"] = trigger
    state["notes"] = [{"role": "user", "content": f"{title}\n{text}"}]
    state["upto"] = history.origin(end - 1)
    return [*opening, *state["notes"], *history[end:]]
