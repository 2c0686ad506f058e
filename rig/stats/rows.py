"""The record as a row for each attempt. No sum or mean skips a figure that is unknown."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from rig.core.arrays import Floats
from rig.record.prices import Prices
from rig.record.profile import Profile
from rig.record.reader import Record
from rig.record.schema import ALONE, Attempt, Call

Row = dict[str, Any]
TOKENS = ["prompt_tokens", "cached_tokens", "uncached_tokens", "output_tokens"]
SECONDS = ["wall_s", "model_s", "tool_s", "other_s"]
PREDICTED = ("model_s", "energy_j", "net_energy_j")
UNKNOWN = float("nan")


def attempt_rows(
    record: Record, prices: Prices | None = None, profile: Profile | None = None
) -> list[Row]:
    """The attempts that count, each with the totals of its calls, its cost and its grade."""
    repos = {task.id: task.repo for task in record.manifest.tasks}
    rows = []
    for attempt in (attempt for attempt in record.attempts if attempt.valid):
        grade = record.grades.get((attempt.task, attempt.patch or ""))
        calls = record.calls.get(attempt.attempt_id, [])
        rows.append(
            vars(attempt)
            | _totals(attempt, calls)
            | (_estimates(attempt, calls, profile) if profile else {})
            | (prices.bill(calls) if prices else {})
            | {"repo": repos[attempt.task], "resolved": grade.resolved if grade else None}
        )
    _find_hits_when_alone(rows)
    return rows


def _estimates(attempt: Attempt, calls: Sequence[Call], profile: Profile) -> Row:
    """A profile is of one request at a time, and never replaces what was measured."""
    if attempt.concurrency > 1:
        return {}
    found = profile.estimate(calls)
    if attempt.source == "predicted":
        return found | {"wall_s": found["model_s"], "other_s": UNKNOWN}
    return {key: value for key, value in found.items() if key not in PREDICTED}


def _find_hits_when_alone(rows: list[Row]) -> None:
    """Where the same turns were also run alone, their hits stand in for the cache model's."""
    alone = {
        (row["arm"], row["task"], row["repeat"]): row["cached_tokens"]
        for row in rows
        if (row["rho"], row["concurrency"]) == ALONE
    }
    for row in rows:
        if row["source"] != "measured" or (row["rho"], row["concurrency"]) == ALONE:
            key = row["arm"], row["task"], row["repeat"]
            row["hits_when_alone"] = alone.get(key, row["hits_when_alone"])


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
        "answered_calls": sum(not call.error for call in calls),
        "first_tokens_s": _sum(call.first_token_s for call in calls if not call.error),
        "wall_s": wall_s,
        "model_s": model_s,
        "other_s": wall_s - model_s - (attempt.tool_s or 0),
    }


def _seconds(line: Attempt | Call) -> float:
    return UNKNOWN if line.start_s is None or line.end_s is None else line.end_s - line.start_s


def _sum(counts: Iterable[float | None]) -> float:
    return sum([UNKNOWN if count is None else count for count in counts])
