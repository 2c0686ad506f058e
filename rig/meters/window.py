"""Measures time and energy over a stretch of work."""

import threading
from collections.abc import Callable, Sequence
from typing import Self

from rig.core.clock import now_s
from rig.meters.energy import Energy, window_energy
from rig.meters.nvml import Card
from rig.record.schema import PowerSample

# A busy host delays a thread by more than two very short intervals, without harm to the integral.
SHORTEST_GAP_S = 2.0


class EnergyWindow:
    """A `with` block whose cards are sampled at both ends and every `interval_s` between."""

    def __init__(
        self, cards: Sequence[Card], interval_s: float, keep: Callable[[PowerSample], None]
    ) -> None:
        self._cards = cards
        self._interval_s = interval_s
        self._keep = keep
        self._samples: list[PowerSample] = []
        self._over = threading.Event()
        self._sampler = threading.Thread(target=self._sample_until_over, daemon=True)
        self.start_s = self.end_s = now_s()
        self.energy = Energy()

    def __enter__(self) -> Self:
        self._sample()
        self._sampler.start()
        self.start_s = now_s()
        return self

    def __exit__(self, *_: object) -> None:
        self.end_s = now_s()
        self._over.set()
        self._sampler.join()
        self._sample()
        self.energy = window_energy(self._samples, max(2 * self._interval_s, SHORTEST_GAP_S))
        for sample in self._samples:
            self._keep(sample)

    def _sample(self) -> None:
        self._samples += [card.sample() for card in self._cards]

    def _sample_until_over(self) -> None:
        while not self._over.wait(self._interval_s):
            self._sample()
