"""The record as tables. NaN is a figure that is not known, and no sum skips one."""

from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd

from rig.record.reader import Record
from rig.record.schema import Attempt, Call

TOKENS = ["prompt_tokens", "cached_tokens", "uncached_tokens", "output_tokens"]
SECONDS = ["wall_s", "model_s", "tool_s", "other_s"]
JOULES = ["energy_j", "net_energy_j", "counter_j", "sampled_j"]
FIGURES = [*TOKENS, "peak_prompt_tokens", *SECONDS, *JOULES, "kv_occupancy_s", "resolved"]


def call_frame(record: Record) -> pd.DataFrame:
    """The calls of committed, valid attempts."""
    valid = (attempt for attempt in record.attempts if attempt.valid)
    calls = (call for attempt in valid for call in record.calls.get(attempt.attempt_id, []))
    frame = pd.DataFrame([vars(call) for call in calls], columns=list(Call.model_fields))
    frame = frame.astype(dict.fromkeys(["start_s", "end_s", "first_token_s"], float))
    frame["uncached_tokens"] = frame["prompt_tokens"] - frame["cached_tokens"]
    frame["latency_s"] = frame["end_s"] - frame["start_s"]
    return frame


def attempt_frame(record: Record) -> pd.DataFrame:
    """Every committed attempt, valid or not, with the totals of its calls and its grade."""
    repos = {task.id: task.repo for task in record.manifest.tasks}
    rows = []
    for attempt in record.attempts:
        grade = record.grades.get((attempt.task, attempt.patch or ""))
        rows.append(
            vars(attempt)
            | _totals(attempt, record.calls.get(attempt.attempt_id, []))
            | {"repo": repos[attempt.task], "resolved": grade.resolved if grade else None}
        )
    frame = pd.DataFrame(
        rows, columns=list(dict.fromkeys([*Attempt.model_fields, "repo", *FIGURES]))
    )
    return frame.astype({"valid": bool} | dict.fromkeys(FIGURES, float))


def _totals(attempt: Attempt, calls: Sequence[Call]) -> dict[str, Any]:
    prompt = _sum(call.prompt_tokens for call in calls)
    cached = _sum(call.cached_tokens for call in calls)
    wall_s = _seconds(attempt) + attempt.preload_s
    model_s = sum(map(_seconds, calls))
    return {
        "prompt_tokens": prompt,
        "cached_tokens": cached,
        "uncached_tokens": prompt - cached,
        "output_tokens": _sum(call.output_tokens for call in calls),
        "peak_prompt_tokens": max((call.prompt_tokens or 0 for call in calls), default=0),
        "wall_s": wall_s,
        "model_s": model_s,
        "other_s": wall_s - model_s - (attempt.tool_s or 0),
    }


def _seconds(line: Attempt | Call) -> float:
    return float("nan") if line.start_s is None or line.end_s is None else line.end_s - line.start_s


def _sum(counts: Iterable[int | None]) -> float:
    return sum(float("nan") if count is None else count for count in counts)


def mean(values: "pd.Series[Any]") -> float | None:
    """None unless there are values and all are known."""
    return float(values.mean()) if len(values) and not values.isna().any() else None
