"""Bounds on a mean that hold however often they are looked at, for values from -1 to 1.

A gambler bets against a claim about the mean, task by task, at a mixture of fixed stakes. If the
claim is true, the chance that the wealth ever grows twentyfold is at most 5%. See Waudby-Smith and
Ramdas, "Estimating means of bounded random variables by betting" (2024).
"""

from typing import Literal

import numpy as np

from rig.core.arrays import Floats

ERROR_RATE = 0.05
STAKES = np.array([0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.75, 0.9])  # of the most that can be lost
Decision = Literal["pass", "worse"] | None


def shown_above(values: Floats, claim: float) -> float:
    """After how many values the mean was shown to be above `claim`. Infinity if it has not been."""
    gains = np.log1p(np.outer(values - claim, STAKES / (1 + claim)))
    wealth = np.exp(np.minimum(gains.cumsum(axis=0), 50)).mean(axis=1)
    won = np.flatnonzero(wealth >= 1 / ERROR_RATE)
    return float(won[0] + 1) if len(won) else np.inf


def decide(differences: Floats, margin: float) -> tuple[Decision, float]:
    """What was shown first, and after how many tasks: that an arm loses less than the margin
    against the baseline, or that it loses."""
    passed, worse = shown_above(differences, -margin), shown_above(-differences, 0)
    first = min(passed, worse)
    return None if first == np.inf else "pass" if passed == first else "worse", first


def bounds(values: Floats) -> list[float]:
    def lower(values: Floats) -> float:
        low, high = -1.0, 1.0
        for _ in range(20):
            middle = (low + high) / 2
            low, high = (middle, high) if shown_above(values, middle) < np.inf else (low, middle)
        return low

    return [lower(values), -lower(-values)]
