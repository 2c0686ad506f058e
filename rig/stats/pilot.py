"""What a small run tells of a larger one: how much its arms disagree, and how long they take."""

from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from rig.core.arrays import Floats
from rig.record.reader import Record
from rig.stats.quality import disagreement
from rig.stats.rows import attempt_rows, load_of


@dataclass(frozen=True)
class Difference:
    """Between an arm and the baseline."""

    arm: str
    by_task: Floats
    """In grade, as the mean over the task's repeats."""
    baseline_mean: float


def widest_difference(record: Record, wanted: Container[str], repeats: int) -> Difference | None:
    """That of the arm which disagrees most with the baseline.

    Only the `wanted` arms count, if the record has any of them, and only the first `repeats`.
    """
    grades = {}
    for row in attempt_rows(record):
        grade = row["resolved"] if row["score"] is None else row["score"]
        counts = row["repeat"] <= repeats and load_of(row) == record.manifest.loads[0]
        if counts and grade is not None:
            grades[row["arm"], row["task"], row["repeat"]] = float(grade)
    baseline = record.manifest.arms[0].name
    by_arm: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for (arm, task, repeat), grade in grades.items():
        if arm != baseline and (theirs := grades.get((baseline, task, repeat))) is not None:
            by_arm[arm][task].append(grade - theirs)
    names = [name for name in by_arm if name in wanted] or list(by_arm)
    base = [grade for (arm, _, _), grade in grades.items() if arm == baseline]
    found = [
        Difference(name, np.array([*map(fmean, by_arm[name].values())]), fmean(base))
        for name in names
    ]
    return max(found, key=lambda each: disagreement(each.by_task), default=None)
