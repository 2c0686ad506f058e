"""Where a study of the fast design stands. The loop and the report both go by this."""

from collections.abc import Container, Iterable, Mapping, Sequence
from itertools import takewhile

import numpy as np

from rig.core.arrays import Floats
from rig.core.betting import Decision, decide
from rig.core.ids import digest
from rig.record.schema import Attempt, Grade

GATE_MIN_TASKS, GATE_MIN_SUCCESSES = 30, 5


def seeded_order(tasks: Iterable[str], seed: int) -> list[str]:
    return sorted(tasks, key=lambda task: digest([seed, task]))


def up_to_first_open(order: Sequence[str], unfinished: Container[str]) -> list[str]:
    """Short tasks end first. So a verdict waits for each task that began before those it uses."""
    return list(takewhile(lambda task: task not in unfinished, order))


def decisions(
    attempts: Iterable[Attempt],
    grades: Mapping[tuple[str, str], Grade],
    arms: Sequence[str],
    order: Sequence[str],
    gate_points: float,
) -> dict[str, Decision]:
    """For each arm but the first, which is the baseline."""
    scores = {}
    for attempt in attempts:
        grade = grades.get((attempt.task, attempt.patch or ""))
        if attempt.valid and attempt.source == "measured" and grade:
            scores[attempt.arm, attempt.task] = float(grade.score or grade.resolved or 0)
    base, found = arms[0], {}
    for arm in arms[1:]:
        both = (task for task in order if (arm, task) in scores and (base, task) in scores)
        pairs = np.array([(scores[base, task], scores[arm, task]) for task in both]).reshape(-1, 2)
        found[arm] = decision(pairs[:, 0], pairs[:, 1], gate_points)
    return found


def decision(base: Floats, arm: Floats, gate_points: float) -> Decision:
    """Any arm is as good as a baseline that solves next to nothing, so that is no pass."""
    found = decide(arm - base, gate_points / 100)[0]
    enough = len(base) >= GATE_MIN_TASKS and base.sum() >= GATE_MIN_SUCCESSES
    return found if enough or found == "worse" else None
