"""The cheapest schedule of masks for a whole recording: a limit for the policies that mask.

Costs are in tokens at the write price. `ratio` is the price of reading the cache over that.
"""

from bisect import bisect_left
from itertools import accumulate
from typing import NamedTuple

from rig.core.messages import Message
from rig.policies.edits import at_least, masked, with_masked
from rig.policies.history import History


class Edit(NamedTuple):
    at_length: int
    """The length of the history at the call that makes it."""
    masks: list[int]
    """The indexes of the observations that it masks."""


class _Schedule(NamedTuple):
    cost: float
    """Against no edit at all, so that a saving is negative."""
    edits: list[Edit]


def hindsight(history: History, keep: int = 5, ratio: float = 0.08) -> list[Message]:
    """Mask at the cheapest moments, which it finds by looking ahead in a recording.

    No live agent can use it. It shows the most that masking could save on a cache that never
    expires or evicts. It leaves the last `keep` observations, and prices a cached token at `ratio`
    times an uncached one.
    """
    at_least(1, keep=keep)
    if not history:
        return history
    if "recording" not in history.state:
        raise ValueError("hindsight needs the future: use it alone, in rig predict or rig replay")
    if "schedule" not in history.state:
        whole, lengths = history.state["recording"]
        history.state["schedule"] = best_schedule(whole, lengths, keep, ratio)
    made = [edit for edit in history.state["schedule"] if edit.at_length <= len(history)]
    return with_masked(history, (index for edit in made for index in edit.masks))


def best_schedule(whole: History, lengths: list[int], keep: int, ratio: float) -> list[Edit]:
    """Finds the cheapest edits by dynamic programming, where call n sees `lengths[n]` messages.

    An edit masks from an observation behind the last edit up to the last one that it may touch.
    Its saving and its rewrite then depend on no other edit, and the cheapest sum is found in order.
    """
    observations = whole.observations
    turns = whole.turns
    tokens_before = [0, *accumulate(map(whole.tokens, whole))]
    gains = [whole.tokens(whole[i]) - whole.tokens(masked(whole[i])) for i in observations]
    freed_before = [0, *accumulate(gains)]
    # For each observation, this has the cheapest edits that leave it and all later ones untouched.
    best = [_Schedule(0, [])] * (len(observations) + 1)
    for call, length in enumerate(lengths):
        replies = [index for index in turns if index < length]
        cached = tokens_before[replies[-1] + 1] if replies else 0
        calls_left = len(lengths) - call
        end = max(0, bisect_left(observations, length) - keep)
        for start in range(end):
            freed = freed_before[end] - freed_before[start]
            rewritten = max(0, cached - tokens_before[observations[start]] - freed)
            cost = best[start].cost + (1 - ratio) * rewritten - ratio * freed * calls_left
            if cost < best[end].cost:
                edits = [*best[start].edits, Edit(length, observations[start:end])]
                best[end:] = [_Schedule(cost, edits)] * (len(best) - end)
    return best[-1].edits
