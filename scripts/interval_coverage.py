"""Simulates studies of the paper's size with known effects, and counts how often each kind of 95%
interval holds the truth. All figures here are simulated.

Repositories differ in how long their attempts run, in what the policy does to them, and in how
often it changes an outcome. The sizes are those of a balanced 100 of SWE-bench Verified.
"""

import numpy as np
import pandas as pd

from rig.stats.intervals import METHODS, Interval
from rig.stats.quality import quality

SIZES = [10] * 9 + [7, 2, 1]
DELTA_PROMPT, DELTA_CACHED, POINTS = -75_100, -135_900, -3
FIGURES = ("ΔU", "ρ*", "resolved points")


def coverage(method: str, studies: int, seed: int = 0) -> dict[str, float]:
    random = np.random.default_rng(seed)
    repo = np.repeat(np.arange(len(SIZES)), SIZES)
    intervals = METHODS[method]([str(r) for r in repo])

    def factor(between: float, within: float) -> np.ndarray:
        """Skewed, shared in part within a repository, and 1 on average."""
        shared = random.lognormal(-(between**2) / 2, between, len(SIZES))[repo]
        return np.asarray(shared * random.lognormal(-(within**2) / 2, within, len(repo)))

    def holds(bounds: Interval, truth: float) -> bool:
        return bounds is not None and bounds[0] <= truth <= bounds[1]

    hits = []
    for _ in range(studies):
        length = factor(0.25, 0.5)
        prompt = DELTA_PROMPT * length * factor(0.1, 0.3)
        cached = DELTA_CACHED * length * factor(0.1, 0.2)
        lean = random.uniform(-0.05, 0.05, len(SIZES))[repo]
        draw = random.random(len(repo))
        lost, won, both = draw < 0.09 + lean, draw > 0.94 + lean, (draw > 0.4) & (draw < 0.6)
        outcomes = ((both | side).astype(float) for side in (lost, won))
        points = quality(next(outcomes), next(outcomes), intervals, live=True)
        hits.append(
            [
                holds(intervals.mean(prompt - cached), DELTA_PROMPT - DELTA_CACHED),
                holds(intervals.ratio(prompt, cached), DELTA_PROMPT / DELTA_CACHED),
                holds(points["delta_resolved_points_ci"], POINTS),
            ]
        )
    return dict(zip(FIGURES, np.mean(hits, axis=0), strict=True))


if __name__ == "__main__":
    table = pd.DataFrame({method: coverage(method, 10_000) for method in METHODS})
    print(table.map("{:.1%}".format).to_string())
