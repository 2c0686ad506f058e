"""The policies that mask only when that pays for the lost cache."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from itertools import accumulate
from statistics import fmean

from rig.core.messages import LastCall, Message
from rig.policies.edits import at_least, masked, with_masked
from rig.policies.history import History

ROUNDING = 1024  # a hit may fall short by this much from the size of the cache's blocks alone
MEMORY = 0.7  # the weight of the earlier calls in the share of hits that is lost
Schedule = list[tuple[int, list[int]]]
"""For each edit, the length of the history then, and the indexes that it masks."""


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
    judged = bisect_right(history.observations, state.get("cut", -1), key=history.origin)
    stale = history.observations[judged:-keep]
    if stale and (start := first_to_mask(history, stale, ratio)) is not None:
        hidden.update(map(history.origin, stale[start:]))
        state["cut"], state["rent"] = history.origin(stale[-1]), 0
    return with_masked(history, history.observations_from(hidden))


def first_to_mask(history: History, stale: list[int], ratio: float, extra: float = 0) -> int | None:
    """From which of the `stale` observations on to mask now, if that pays. An edit rewrites what
    is behind it, and `extra` tokens more."""
    state, backwards = history.state, reversed(range(len(history)))
    last_reply = next((i for i in backwards if history[i]["role"] == "assistant"), 0)
    gains = [history.tokens(history[i]) - history.tokens(masked(history[i])) for i in stale]
    state["rent"] = state.get("rent", 0) + ratio * sum(gains)

    def rewrite(start: int) -> float:
        # What came after the last reply is written now in any case.
        behind = history[start : last_reply + 1]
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
    turns = len(history.turns)
    profits = [
        (ratio * turns + 1 - ratio) * tokens - rewrite(i)
        for i, tokens in zip(stale, freed, strict=True)
    ]
    return profits.index(max(profits)) if max(profits) > 0 else None


def frugal(
    history: History, keep: int = 5, ratio: float = 0.08, expiry_s: float = 0.0
) -> list[Message]:
    """Like `thrifty`, but it masks sooner as the cache loses hits, and at once on its expiry."""
    at_least(1, keep=keep)
    return masked_when_it_pays(history, history.observations[:-keep], ratio, expiry_s)


def masked_when_it_pays(
    history: History, dispensable: list[int], ratio: float, expiry_s: float
) -> list[Message]:
    at_least(0, expiry_s=expiry_s)
    if not 0 <= ratio <= 1:
        raise ValueError("ratio must be between 0 and 1")
    state, last = history.state, history.last_call
    hidden, judged = state.setdefault("hidden", set()), state.setdefault("judged", set())
    cache: _Cache = state.setdefault("cache", _Cache())
    cache.learn(last)
    shown = with_masked(history, history.observations_from(hidden))
    stale = sorted(set(dispensable) - history.observations_from(judged))
    now: list[int] = []
    if last and 0 < expiry_s < last.seconds_since:  # everything is written again in any case
        now = [
            i for i in dispensable if history.tokens(shown[i]) > history.tokens(masked(shown[i]))
        ]
        now = [i for i in now if history.origin(i) not in hidden]
        cache.could_hit = 0
    elif stale:
        # A token that the cache loses is read at the write price.
        ratio += (1 - ratio) * cache.lost
        extra = cache.lost_by_edit and cache.lost_by_edit * sum(
            map(history.tokens, shown[: stale[0]])
        )
        if (start := first_to_mask(history, stale, ratio, extra)) is not None:
            now = stale[start:]
            cache.could_hit, cache.edited = sum(map(history.tokens, shown[: now[0]])), True
    if now:
        hidden.update(map(history.origin, now))
        judged.update(map(history.origin, stale))
        state["rent"] = 0
    for i in now:
        shown[i] = masked(shown[i])
    return shown


@dataclass
class _Cache:
    """What the hits have shown of the cache, each as a share of the tokens that could have hit."""

    lost: float = 0
    lost_by_edit: float = 0
    """Before an edit's own place, where the cache can resume only at a few places."""
    could_hit: int = 0
    edited: bool = False
    """Both are of the call that is being made."""

    def learn(self, last: LastCall | None) -> None:
        if last and last.cached_tokens is not None and self.could_hit > ROUNDING:
            missed = self.could_hit - last.cached_tokens
            share = missed / self.could_hit if missed > ROUNDING else 0
            if self.edited:
                self.lost_by_edit = max(0, share - self.lost)
            if not self.edited or share < self.lost:
                self.lost = MEMORY * self.lost + (1 - MEMORY) * share
        self.could_hit, self.edited = (last and last.prompt_tokens) or 0, False


def hindsight(history: History, keep: int = 5, ratio: float = 0.08) -> list[Message]:
    """Mask on the schedule that is cheapest for the whole recording: a limit for `thrifty`."""
    at_least(1, keep=keep)
    if not history:
        return history
    if "recording" not in history.state:
        raise ValueError("hindsight needs the future: use it alone, in rig predict or rig replay")
    if "schedule" not in history.state:
        whole, lengths = history.state["recording"]
        history.state["schedule"] = best_schedule(whole, lengths, keep, ratio)
    edits = history.state["schedule"]
    return with_masked(history, (i for at, some in edits if at <= len(history) for i in some))


def best_schedule(whole: History, lengths: list[int], keep: int, ratio: float) -> Schedule:
    """The edits, where call n sees `lengths[n]` messages.

    An edit masks from an observation behind the last edit up to the last one that it may touch.
    Its saving and its rewrite then depend on no other edit, and the cheapest sum is found in order.
    """
    observations, turns = whole.observations, whole.turns
    before = [0, *accumulate(map(whole.tokens, whole))]
    gains = (whole.tokens(whole[i]) - whole.tokens(masked(whole[i])) for i in observations)
    freed = [0, *accumulate(gains)]
    # For each observation: the cheapest edits that leave it and all later ones untouched.
    best: list[tuple[float, Schedule]] = [(0, [])] * (len(observations) + 1)
    for call, length in enumerate(lengths):
        replies = [i for i in turns if i < length]
        cached = before[replies[-1] + 1] if replies else 0
        end = max(0, bisect_left(observations, length) - keep)
        for start in range(end):
            tokens = freed[end] - freed[start]
            rewrite = max(0, cached - before[observations[start]] - tokens)
            cost = best[start][0] + (1 - ratio) * rewrite - ratio * tokens * (len(lengths) - call)
            if cost < best[end][0]:
                edits = [*best[start][1], (length, observations[start:end])]
                best[end:] = [(cost, edits)] * (len(best) - end)
    return best[-1][1]
