"""From a pilot, the hours that the whole study would take."""

from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean

from rig.record.reader import Record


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
