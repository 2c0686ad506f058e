"""Samples the server's cards, and keeps the samples from around the times when a call was open."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Self

from rig.meters.nvml import Card
from rig.record.schema import PowerSample

INTERVAL_S = 0.1


class Power:
    def __init__(self, cards: Sequence[Card], keep: Callable[[PowerSample], object]) -> None:
        self._cards, self._keep = cards, keep
        self._begun = self._ended = 0
        self._over = threading.Event()
        self._sampler = threading.Thread(target=self._sample, args=[self._read()], daemon=True)

    def __enter__(self) -> Self:
        if self._cards:
            self._sampler.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._over.set()
        if self._cards:
            self._sampler.join()

    @contextmanager
    def busy(self) -> Iterator[None]:
        self._begun += 1
        try:
            yield
        finally:
            self._ended += 1

    def _read(self) -> list[PowerSample]:
        return [card.sample() for card in self._cards]

    def _sample(self, unkept: list[PowerSample]) -> None:
        ended_before, over = 0, False
        while not over:
            over, ended = self._over.wait(INTERVAL_S), self._ended
            now = self._read()
            if self._begun > ended_before:  # a call was open at some time since the last samples
                for sample in unkept + now:
                    self._keep(sample)
                now = []
            unkept, ended_before = now, ended
