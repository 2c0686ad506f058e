from bisect import bisect_left
from itertools import accumulate

from rig.core.messages import Message
from rig.policies.edits import at_least, masked, with_masked
from rig.policies.history import History

Schedule = list[tuple[int, list[int]]]
"""For each edit, the length of the history then, and the indexes that it masks."""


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
