from bisect import bisect_left
from itertools import accumulate

from rig.policies.edits import at_least, masked, with_masked
from rig.policies.history import History, Message


def hindsight(history: History, keep: int = 5, ratio: float = 0.08) -> list[Message]:
    """Mask on the schedule that is cheapest for the whole recording: a limit for `thrifty`."""
    at_least(1, keep=keep)
    if not history:
        return history
    if "recording" not in history.state:
        raise ValueError("hindsight needs the future: use it alone, in rig predict or rig replay")
    if "schedule" not in history.state:
        whole, lengths = history.state["recording"]
        history.state["schedule"] = dict(
            zip(lengths, best_schedule(whole, lengths, keep, ratio), strict=True)
        )
    return with_masked(history, history.observations[: history.state["schedule"][len(history)]])


def best_schedule(whole: History, lengths: list[int], keep: int, ratio: float) -> list[int]:
    """How many observations are masked at each call, where call n sees `lengths[n]` messages."""
    observations = whole.observations
    before = [0, *accumulate(map(whole.tokens, whole))]
    gains = (whole.tokens(whole[i]) - whole.tokens(masked(whole[i])) for i in observations)
    freed = [0, *accumulate(gains)]
    # For each number of masked observations: the least cost of getting there, and the way.
    best: dict[int, tuple[float, list[int]]] = {0: (0, [])}
    for length in lengths:
        replies = [i for i in whole.turns if i < length]
        cached = before[replies[-1] + 1] if replies else 0
        most = max(0, bisect_left(observations, length) - keep)
        edits = [
            (
                cost
                + (1 - ratio) * max(0, cached - before[observations[n]] - freed[most] + freed[n]),
                way,
            )
            for n, (cost, way) in best.items()
            if n < most
        ]
        if edits:
            best[most] = min([*edits, *filter(None, [best.get(most)])])
        best = {n: (cost - ratio * freed[n], [*way, n]) for n, (cost, way) in best.items()}
    return min(best.values())[1]
