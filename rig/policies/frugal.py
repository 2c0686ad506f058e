from rig.core.messages import Message
from rig.policies.edits import at_least, masked, with_masked
from rig.policies.history import History
from rig.policies.thrifty import first_to_mask

ROUNDING = 1024  # a hit may fall short by this much from the size of the cache's blocks alone
MEMORY = 0.7  # the weight of the earlier calls in the share of hits that is lost


def frugal(
    history: History, keep: int = 5, ratio: float = 0.08, expiry_s: float = 0.0
) -> list[Message]:
    """Like `thrifty`, but it masks sooner as the cache loses hits, and at once on its expiry."""
    at_least(1, keep=keep)
    return masked_when_it_pays(history, history.observations[:-keep], ratio, expiry_s)


def masked_when_it_pays(
    history: History, dispensable: list[int], ratio: float, expiry_s: float
) -> list[Message]:
    """A token that the cache loses is read at the write price, so losses raise the `ratio`."""
    at_least(0, expiry_s=expiry_s)
    if not 0 <= ratio <= 1:
        raise ValueError("ratio must be between 0 and 1")
    state, last = history.state, history.last_call
    hidden, judged = state.setdefault("hidden", set()), state.setdefault("judged", set())
    stale = [i for i in dispensable if history.origin(i) not in judged]
    ratio += (1 - ratio) * _share_lost(history)
    now: list[int] = []
    if last and 0 < expiry_s < last.seconds_since:  # everything is written again in any case
        now = [
            i
            for i in dispensable
            if history.tokens(history[i]) > history.tokens(masked(history[i]))
        ]
        state["unedited"] = None  # this miss says nothing about the next call
    elif stale and (start := first_to_mask(history, stale, ratio)) is not None:
        now = stale[start:]
        state["unedited"] = min(state["unedited"] or 0, _tokens_before(history, now[0]))
    if now:
        hidden.update(map(history.origin, now))
        judged.update(map(history.origin, stale))
        state["rent"] = 0
    return with_masked(history, (i for i in history.observations if history.origin(i) in hidden))


def _share_lost(history: History) -> float:
    """Of the tokens that the recent calls could have hit. It also notes how many the next can."""
    state, last = history.state, history.last_call
    lost: float = state.get("lost", 0)
    if last and last.cached_tokens is not None and (could := state.get("unedited") or 0) > ROUNDING:
        missed = could - last.cached_tokens
        lost = MEMORY * lost + (1 - MEMORY) * (missed > ROUNDING) * missed / could
    state["lost"], state["unedited"] = lost, last and last.prompt_tokens
    return lost


def _tokens_before(history: History, index: int) -> int:
    hidden = (i for i in history.observations if history.origin(i) in history.state["hidden"])
    return sum(map(history.tokens, with_masked(history, hidden)[:index]))
