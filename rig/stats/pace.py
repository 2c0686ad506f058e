"""Finds the attempts that ran while the machine or the engine was slower than usual."""

from collections import defaultdict

import numpy as np

from rig.record.reader import Record
from rig.record.schema import BUSY_CPU, Start

SLOWER, SLOWER_S = 1.5, 0.02  # a reference request is slow if it is past both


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
        limit_s, started = max(SLOWER * quiet_s, quiet_s + SLOWER_S), None
        before: list[str] = []
        for (start_id, seconds), attempts in references.items():
            if seconds > limit_s:
                slowed.update(attempts, before if start_id == started else ())
            before, started = attempts, start_id
    return slowed


def machine_of(start: Start) -> str:
    return str([start.details.get("host"), *start.details.get("gpus", ())])
