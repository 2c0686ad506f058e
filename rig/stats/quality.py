"""Whether a policy is shown to resolve about as many tasks as the baseline."""

import math
from typing import Any

from rig.core.arrays import Floats
from rig.stats.intervals import Method
from rig.stats.rows import mean

GATE_POINTS = 5
GATE_MIN_TASKS = 30
FEWEST_TO_PASS = 72  # tasks, on all of which the arms agree
GATE_MIN_SUCCESSES = 5
Z_GATE, Z_POWER = 1.96, 0.84  # a 95% interval that clears the gate 80% of the time
KEYS: tuple[str, ...] = ("delta_resolved_points", "delta_resolved_points_ci", "gate")
KEYS += ("only_baseline_resolved", "only_arm_resolved", "tasks_to_settle")


def quality(
    base: Floats, arm: Floats, task_of: list[str], method: Method, live: bool
) -> dict[str, Any]:
    """From both sides' outcomes, pair by pair. Repeats of a task are no further evidence."""
    points = 100 * (arm - base)
    if not live or (delta := mean(points)) is None:
        return dict.fromkeys(KEYS)
    pairs, lost, won = len(points), int((points < 0).sum()), int((points > 0).sum())
    tasks = len(set(task_of))
    solved = len({task for task, resolved in zip(task_of, base, strict=True) if resolved})
    if bounds := method.mean(points):
        # Few disagreements give a spread near zero. Seeing none in n tasks allows this many points.
        least = 100 * (1 - 0.025 ** (1 / tasks))
        bounds = [max(-100, min(bounds[0], delta - least)), min(100, max(bounds[1], delta + least))]
    gate = None
    if bounds and tasks >= GATE_MIN_TASKS and solved >= GATE_MIN_SUCCESSES:
        gate = "pass" if bounds[0] > -GATE_POINTS else "fail"
    # If both were equally good, and went on disagreeing this often. Never taken to be never.
    disagreeing = (lost + won + 1) / (pairs + 2)
    needed = math.ceil(disagreeing * ((Z_GATE + Z_POWER) * 100 / GATE_POINTS) ** 2)
    needed = max(needed, FEWEST_TO_PASS)
    return dict(zip(KEYS, (delta, bounds, gate, lost, won, needed if gate else None), strict=True))
