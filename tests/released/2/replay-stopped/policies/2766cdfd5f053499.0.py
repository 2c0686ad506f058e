from itertools import accumulate
from statistics import fmean

from rig.core.messages import Message
from rig.policies.edits import at_least, masked, with_masked
from rig.policies.history import History


def thrifty(history: History, keep: int = 5, ratio: float = 0.08) -> list[Message]:
    """Mask observations older than the last `keep`, but only when that pays for the lost cache.

    `ratio` is the price of reading the cache over that of writing to it.
    Old observations cost rent: they are read again at every call. Masking them costs a rewrite of
    everything behind the first edit. Costs here are in tokens at the write price.
    """
    at_least(1, keep=keep)
    if not 0 <= ratio <= 1:
        raise ValueError("ratio must be between 0 and 1")
    state, hidden = history.state, history.state.setdefault("hidden", set())
    stale = [i for i in history.observations[:-keep] if history.origin(i) > state.get("cut", -1)]
    if stale and (start := first_to_mask(history, stale, ratio)) is not None:
        hidden.update(map(history.origin, stale[start:]))
        state["cut"], state["rent"] = history.origin(stale[-1]), 0
    return with_masked(history, (i for i in history.observations if history.origin(i) in hidden))


def first_to_mask(history: History, stale: list[int], ratio: float, extra: float = 0) -> int | None:
    """From which of the `stale` observations on to mask now, if that pays. An edit rewrites what
    is behind it, and `extra` tokens more."""
    state, turns = history.state, history.turns
    gains = [history.tokens(history[i]) - history.tokens(masked(history[i])) for i in stale]
    state["rent"] = state.get("rent", 0) + ratio * sum(gains)

    def rewrite(start: int) -> float:
        # What came after the last reply is written now in any case.
        behind = history[start : max(turns, default=0) + 1]
        return (1 - ratio) * (extra + sum(map(history.tokens, behind)))

    # Text among the stale observations is rewritten once, whenever the edit comes. The recent
    # turns are a price that each edit pays anew, so buy when the rent has reached it: sooner if
    # they are shorter than usual just now, and later if they are longer.
    state.setdefault("prices", []).append(price := rewrite(stale[-1] + 1))
    if state["rent"] * fmean(state["prices"]) < price * price:
        return None
    # The attempt may end before the edit has paid. The best guess is that it is halfway through.
    # A short observation may not be worth the text behind it, and the edit then starts later.
    freed = reversed(list(accumulate(reversed(gains))))
    profits = [
        (ratio * len(turns) + 1 - ratio) * tokens - rewrite(i)
        for i, tokens in zip(stale, freed, strict=True)
    ]
    return profits.index(max(profits)) if max(profits) > 0 else None
