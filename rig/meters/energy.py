"""From a window's samples to joules."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from rig.record.schema import PowerSample


@dataclass(frozen=True)
class Energy:
    """Totals over all metered cards. A total is None unless it is known for every card."""

    gross_j: float | None = None
    """Each card's counter where it has one, else its integrated power."""
    counter_j: float | None = None
    sampled_j: float | None = None
    seconds: float = 0.0
    gap: bool = False
    """Whether some card went unread for too long."""

    @property
    def mean_w(self) -> float | None:
        return None if self.gross_j is None or not self.seconds else self.gross_j / self.seconds

    def above(self, idle_w: float | None) -> float | None:
        """Joules beyond idling. Noise can make this negative, and clipping would bias the mean."""
        if self.gross_j is None or idle_w is None:
            return None
        return self.gross_j - idle_w * self.seconds


def window_energy(samples: Iterable[PowerSample], max_gap_s: float) -> Energy:
    """The energy between each card's first sample and its last."""
    cards: dict[str, list[PowerSample]] = defaultdict(list)
    for sample in samples:
        cards[sample.gpu].append(sample)
    if not cards or any(len(card) < 2 for card in cards.values()):
        return Energy()
    counters = [_counted(card) for card in cards.values()]
    sampled = [_integrated(card, max_gap_s) for card in cards.values()]
    best = [s if c is None else c for c, s in zip(counters, sampled, strict=True)]
    seconds = float(np.mean([card[-1].time_s - card[0].time_s for card in cards.values()]))
    gap = any(_longest_silence(card) > max_gap_s for card in cards.values())
    return Energy(_total(best), _total(counters), _total(sampled), seconds, gap)


def _longest_silence(card: Sequence[PowerSample]) -> float:
    heard = [s.time_s for s in card if s.power_w is not None or s.counter_j is not None]
    return float(np.diff([card[0].time_s, *heard, card[-1].time_s]).max())


def _counted(card: Sequence[PowerSample]) -> float | None:
    if card[0].counter_j is None or card[-1].counter_j is None:
        return None
    readings = [sample.counter_j for sample in card if sample.counter_j is not None]
    if any(later < earlier for earlier, later in pairwise(readings)):
        return None  # the driver was loaded again
    # No card runs on nothing: the window was shorter than the counter's step, or it is stuck.
    return readings[-1] - readings[0] or None


def _integrated(card: Sequence[PowerSample], max_gap_s: float) -> float | None:
    if card[0].power_w is None or card[-1].power_w is None:
        return None
    times, watts = np.array([(s.time_s, s.power_w) for s in card if s.power_w is not None]).T
    return None if np.diff(times).max() > max_gap_s else float(np.trapezoid(watts, times))


def _total(parts: Sequence[float | None]) -> float | None:
    known = [part for part in parts if part is not None]
    return sum(known) if len(known) == len(parts) else None
