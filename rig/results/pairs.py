"""The attempts that two arms both have, and the interval of their mean difference."""

import math
from collections import Counter
from collections.abc import Callable
from functools import cached_property
from typing import Literal

import numpy as np

from rig.core.arrays import Floats
from rig.record.schema import CUT_SHORT
from rig.results.intervals import METHODS, MIN_CLUSTERS, Interval, Jackknife, Method, student_t
from rig.results.rows import TIMED, Column, Row, column

MIN_REPOSITORIES = 8
Cluster = Literal["repo", "original", "block", "round"]


def paired(base: list[Row], arm: list[Row], live: bool) -> tuple[list[Row], list[Row]]:
    """With fixed turns, an attempt that was cut short lacks calls that the other made: no pair."""
    left, right = (
        {(r["task"], r["repeat"]): r for r in side if live or r["status"] not in CUT_SHORT}
        for side in (base, arm)
    )
    keys = sorted(left.keys() & right.keys())
    return [left[key] for key in keys], [right[key] for key in keys]


class Pairs:
    def __init__(self, base: list[Row], arm: list[Row], intervals: str) -> None:
        self.base, self.arm, self._intervals = base, arm, intervals
        self.unit: Cluster = (
            "repo" if len({row["repo"] for row in base}) >= MIN_REPOSITORIES else "original"
        )
        """Repeats of a task are never independent, and tasks of a repository may not be."""

    @cached_property
    def method(self) -> Method:
        return METHODS[self._intervals](self._labels(self.unit))

    def where(self, wanted: Callable[[Row], bool]) -> "Pairs":
        kept = [pair for pair in zip(self.base, self.arm, strict=True) if all(map(wanted, pair))]
        if len(kept) == len(self.base):
            return self
        return Pairs([base for base, _ in kept], [arm for _, arm in kept], self._intervals)

    def delta(self, figure: Column) -> Floats:
        return column(self.arm, figure) - column(self.base, figure)

    def interval(self, figure: Column) -> Interval:
        delta = self.delta(figure)
        if "energy" in figure and any(row["concurrency"] > 1 for row in self.base):
            return METHODS[self._intervals](self._labels("block")).mean(delta)  # one reading each
        bounds = self.method.mean(delta)
        if not bounds or figure not in TIMED or self.base[0]["source"] == "predicted":
            return bounds
        middle, shared = float(delta.mean()), self._shared_error(figure, delta)
        below, above = (math.hypot(bound - middle, shared) for bound in bounds)
        return [middle - below, middle + above]

    def _shared_error(self, figure: Column, delta: Floats) -> float:
        """What a block's attempts have in common: the machine's state, and one idle reading.

        A round is one block of each arm. With enough rounds, this shows as a spread between them
        that their tasks do not explain. With fewer, the idle readings' own spread stands for it.
        """
        rounds = Jackknife(self._labels("round"))
        if rounds.clusters >= MIN_CLUSTERS:
            cells = Jackknife(self._labels("round", self.unit))
            variance = max(0, rounds.variance(delta) - cells.variance(delta))
            return student_t(rounds.clusters - 1) * math.sqrt(variance)
        if "net_energy" not in figure:
            return 0
        watts, seconds = {}, Counter[str]()
        for row in self.base + self.arm:
            watts[row["block"]] = row["idle_w"] or 0
            seconds.update({row["block"]: row["wall_s"] / len(delta)})
        spread_w = np.std(list(watts.values()), ddof=1)
        return float(student_t(len(watts) - 1) * spread_w * math.hypot(*seconds.values()))

    def _labels(self, *keys: Cluster) -> list[str]:
        return ["\0".join(row[key] for key in keys) for row in self.base]
