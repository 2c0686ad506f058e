"""From a pilot, the hours that the whole study would take."""

from collections import defaultdict
from statistics import fmean

from rig.record.reader import Record


def study_hours(record: Record) -> float | None:
    """Attempts with their set-up, blocks with their idling, and grading. Not the engine's start."""
    if (manifest := record.manifest).source == "predicted":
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
    if not record.blocks or any(arm.name not in seconds for arm in manifest.arms):
        return None
    opening = manifest.shards * fmean(block.ready_s - block.start_s for block in record.blocks)
    per_repeat = sum(opening + len(manifest.tasks) * fmean(each) for each in seconds.values())
    return len(manifest.loads) * manifest.repeats * per_repeat / 3600
