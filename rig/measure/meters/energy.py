"""Samples the cards over a stretch of work, and works out its joules."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np

from rig.core.clock import now_s
from rig.measure.meters.nvml import Card
from rig.record.schema import PowerSample

# A busy host delays a thread by more than two very short intervals, without harm to the integral.
SHORTEST_GAP_S = 2.0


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


@contextmanager
def sampling(
    cards: Sequence[Card], interval_s: float, take: Callable[[list[PowerSample]], None]
) -> Iterator[None]:
    """Give `take` a sample of each card at both ends of the block, and every `interval_s`."""
    over = threading.Event()

    def sample() -> None:
        take([card.sample() for card in cards])

    def until_over() -> None:
        while cards and not over.wait(interval_s):
            sample()

    sample()
    (sampler := threading.Thread(target=until_over, daemon=True)).start()
    try:
        yield
    finally:
        over.set()
        sampler.join()
        sample()


class EnergyWindow:
    """A `with` block whose time and energy are measured."""

    def __init__(
        self, cards: Sequence[Card], interval_s: float, keep: Callable[[PowerSample], None]
    ) -> None:
        self._samples: list[PowerSample] = []
        self._sampling = sampling(cards, interval_s, self._samples.extend)
        self._max_gap_s, self._keep = max(2 * interval_s, SHORTEST_GAP_S), keep
        self.start_s = self.end_s = now_s()
        self.energy = Energy()

    def __enter__(self) -> Self:
        self._sampling.__enter__()
        self.start_s = now_s()
        return self

    def __exit__(self, *_: object) -> None:
        self.end_s = now_s()
        self._sampling.__exit__(None, None, None)
        self.energy = window_energy(self._samples, self._max_gap_s)
        for sample in self._samples:
            self._keep(sample)
