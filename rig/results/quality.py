"""Whether a policy is shown to do about as well as the baseline."""

import math
from typing import Any

from rig.core.arrays import Floats
from rig.results.intervals import Method
from rig.results.rows import mean

GATE_POINTS = 5
GATE_MIN_TASKS = 30
FEWEST_TO_PASS = 72  # tasks, on all of which the arms agree
GATE_MIN_SUCCESSES = 5
Z_GATE, Z_POWER = 1.96, 0.84  # a 95% interval that clears the gate 80% of the time
FOR_ANY_GRADE = ("delta_quality_points", "delta_quality_points_ci", "baseline_better", "arm_better")
# The same four figures, under names that fit only a grade of yes or no.
FOR_YES_OR_NO: tuple[str, ...] = ("delta_resolved_points", "delta_resolved_points_ci")
FOR_YES_OR_NO += ("only_baseline_resolved", "only_arm_resolved")
KEYS = (*FOR_ANY_GRADE, *FOR_YES_OR_NO, "gate", "tasks_to_settle")


def quality(
    base: Floats, arm: Floats, task_of: list[str], method: Method, live: bool, scored: bool = False
) -> dict[str, Any]:
    """From both sides' grades, pair by pair. Repeats of a task are no further evidence.

    A grade is 1 or 0 for resolved or not, or if `scored`, any number between them.
    """
    found: dict[str, Any] = dict.fromkeys(KEYS)
    points = 100 * (arm - base)
    if not live or (delta := mean(points)) is None:
        return found
    best: dict[str, float] = {}
    for task, grade in zip(task_of, base.tolist(), strict=True):
        best[task] = max(best.get(task, 0), grade)
    if bounds := method.mean(points):
        least = 100 * least_margin(len(best))
        bounds = [max(-100, min(bounds[0], delta - least)), min(100, max(bounds[1], delta + least))]
    figures = delta, bounds, int((points < 0).sum()), int((points > 0).sum())
    found.update(zip(FOR_ANY_GRADE, figures, strict=True))
    if not scored:
        found.update(zip(FOR_YES_OR_NO, figures, strict=True))
    if bounds and len(best) >= GATE_MIN_TASKS and math.fsum(best.values()) >= GATE_MIN_SUCCESSES:
        found["gate"] = "pass" if bounds[0] > -GATE_POINTS else "fail"
        # If both were equally good, and went on disagreeing this much.
        needed = disagreement(arm - base) * ((Z_GATE + Z_POWER) * 100 / GATE_POINTS) ** 2
        found["tasks_to_settle"] = max(math.ceil(needed), FEWEST_TO_PASS)
    return found


def least_margin(tasks: int) -> float:
    """The share of tasks on which two arms may differ, though a sample of this size shows none.

    An interval reaches at least this far, since few disagreements give a spread near zero.
    """
    return float(1 - 0.025 ** (1 / tasks))


def disagreement(differences: Floats) -> float:
    """Their mean square: for grades of yes or no, the share of tasks on which the arms differ.

    One task of each kind is added, so that a small sample never gives zero.
    """
    return float(differences @ differences + 1) / (len(differences) + 2)
