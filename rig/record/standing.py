"""Where a study of the fast design stands. The loop and the report both go by this."""

from collections.abc import Container, Iterable, Mapping, Sequence
from itertools import takewhile

import numpy as np

from rig.core.betting import Decision, decide
from rig.core.ids import digest
from rig.record.schema import Attempt, Grade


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
        differences = np.array([scores[arm, task] - scores[base, task] for task in both], float)
        found[arm] = decide(differences, gate_points / 100)[0]
    return found
