"""The record as a row for each attempt. No sum or mean skips a figure that is unknown."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from rig.record.reader import Record
from rig.record.schema import Attempt, Call
from rig.stats.intervals import Floats
from rig.stats.prices import Prices

Row = dict[str, Any]
TOKENS = ["prompt_tokens", "cached_tokens", "uncached_tokens", "output_tokens"]
SECONDS = ["wall_s", "model_s", "tool_s", "other_s"]
UNKNOWN = float("nan")


def attempt_rows(record: Record, prices: Prices | None = None) -> list[Row]:
    """The attempts that count, each with the totals of its calls, its cost and its grade."""
    repos = {task.id: task.repo for task in record.manifest.tasks}
    rows = []
    for attempt in (attempt for attempt in record.attempts if attempt.valid):
        grade = record.grades.get((attempt.task, attempt.patch or ""))
        calls = record.calls.get(attempt.attempt_id, [])
        rows.append(
            vars(attempt)
            | _totals(attempt, calls)
            | (prices.bill(calls) if prices else {})
            | {"repo": repos[attempt.task], "resolved": grade.resolved if grade else None}
        )
    return rows


def column(rows: Sequence[Row], figure: str) -> Floats:
    """NaN where the figure is unknown."""
    return np.array([row.get(figure) for row in rows], float)


def mean(values: Floats) -> float | None:
    """None unless there are values and all are known."""
    return float(values.mean()) if len(values) and not np.isnan(values).any() else None


def total(values: Floats) -> float | None:
    return None if mean(values) is None else float(values.sum())


def _totals(attempt: Attempt, calls: Sequence[Call]) -> Row:
    prompt = _sum(call.prompt_tokens for call in calls)
    cached = _sum(call.cached_tokens for call in calls)
    output = _sum(call.output_tokens for call in calls)
    wall_s = _seconds(attempt) + attempt.preload_s
    model_s = sum(map(_seconds, calls))
    text = _sum([attempt.history_tokens, calls[-1].output_tokens if calls else None])
    return {
        "prompt_tokens": prompt,
        "cached_tokens": cached,
        "uncached_tokens": prompt - cached,
        "output_tokens": output,
        "computed_tokens": prompt - cached + output,
        "text_tokens": text,
        "peak_prompt_tokens": max((call.prompt_tokens or 0 for call in calls), default=0),
        "policy_calls": sum(call.kind == "policy" for call in calls),
        "wall_s": wall_s,
        "model_s": model_s,
        "other_s": wall_s - model_s - (attempt.tool_s or 0),
    }


def _seconds(line: Attempt | Call) -> float:
    return UNKNOWN if line.start_s is None or line.end_s is None else line.end_s - line.start_s


def _sum(counts: Iterable[int | None]) -> float:
    return sum([UNKNOWN if count is None else count for count in counts])
