"""Keeps those samples of the server's cards that are from around a time when a call was open."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rig.core.clock import now_s
from rig.record.schema import PowerSample

INTERVAL_S = 0.1


class Power:
    def __init__(self, keep: Callable[[PowerSample], object]) -> None:
        self._keep = keep
        self._open = 0
        self._last_open_s = self._last_sample_s = 0.0
        self._unkept: list[PowerSample] = []

    @contextmanager
    def busy(self) -> Iterator[None]:
        self._open += 1
        try:
            yield
        finally:
            self._last_open_s = now_s()
            self._open -= 1

    def take(self, samples: list[PowerSample]) -> None:
        wanted = self._open or self._last_open_s > self._last_sample_s
        for sample in self._unkept + samples if wanted else ():
            self._keep(sample)
        self._unkept = [] if wanted else samples
        self._last_sample_s = min((sample.time_s for sample in samples), default=0)
