"""Finds the attempts that ran while the machine or the engine was slower than usual."""

from collections import defaultdict

import numpy as np

from rig.record.reader import Record
from rig.record.schema import BUSY_CPU, Start

# Against the quiet machine's time: for two references in a row, for one alone, and at the least.
SLOWER, MUCH_SLOWER, SLOWER_S = 1.5, 2, 0.02


def slowed_attempts(record: Record) -> set[str]:
    """Those that waited for the processor, or have a slow reference request on either side."""
    slowed = {attempt.attempt_id for attempt in record.attempts if BUSY_CPU in attempt.flags}
    starts = {start.start: start for start in record.starts}
    start_of = {block.block: starts.get(block.start) for block in record.blocks}
    # By machine, each reference in its order, with its start and the attempts that followed it.
    series: dict[str, dict[tuple[str, float], list[str]]] = defaultdict(lambda: defaultdict(list))
    for attempt in record.attempts:
        if attempt.reference_s is not None and (start := start_of.get(attempt.block)):
            series[machine_of(start)][start.start, attempt.reference_s].append(attempt.attempt_id)
    for references in series.values():
        quiet_s = np.percentile([seconds for _, seconds in references], 10, method="lower")
        keys = list(references)
        pace = [s / quiet_s if s > quiet_s + SLOWER_S else 1 for _, s in keys]
        for i, key in enumerate(keys):
            lasting = sum(each > SLOWER for each in pace[max(0, i - 1) : i + 2]) > 1
            if pace[i] > (SLOWER if lasting else MUCH_SLOWER):
                same_start = i and keys[i - 1][0] == key[0]
                slowed.update(references[key], references[keys[i - 1]] if same_start else ())
    return slowed


def machine_of(start: Start) -> str:
    return str([start.details.get("host"), *start.details.get("gpus", ())])
