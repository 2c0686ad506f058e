"""What a pilot tells of a larger study: how much its arms disagree, and how long they take."""

from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from rig.core.arrays import Floats
from rig.record.reader import Record
from rig.results.quality import disagreement
from rig.results.rows import attempt_rows, load_of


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


@dataclass(frozen=True)
class Pace:
    """Mean seconds. Starting the engine is in neither."""

    attempt_s: dict[str, float]
    """By arm, with the attempt's set-up and grading."""
    opening_s: float
    """A block's warm-up and idling."""


def pace_of(record: Record) -> Pace | None:
    if record.manifest.source == "predicted":
        return None
    last_end = {block.block: block.ready_s for block in record.blocks}
    seconds = defaultdict(list)
    for attempt in record.attempts:
        if attempt.start_s is None or attempt.end_s is None:
            return None
        if attempt.valid:
            grade = record.grades.get((attempt.task, attempt.patch or ""))
            since = max(0, attempt.end_s - last_end.get(attempt.block, attempt.start_s))
            seconds[attempt.arm].append(since + (grade.seconds if grade else 0))
        last_end[attempt.block] = attempt.end_s
    if not record.blocks or not seconds:
        return None
    opening_s = fmean(block.ready_s - block.start_s for block in record.blocks)
    return Pace({arm: fmean(each) for arm, each in seconds.items()}, opening_s)


def study_hours(record: Record) -> float | None:
    manifest, pace = record.manifest, pace_of(record)
    if not pace or any(arm.name not in pace.attempt_s for arm in manifest.arms):
        return None
    opening = manifest.shards * pace.opening_s
    per_repeat = sum(opening + len(manifest.tasks) * each for each in pace.attempt_s.values())
    return len(manifest.loads) * manifest.repeats * per_repeat / 3600
