"""Totals of some of the calls: those of each model, and those that a policy has labelled."""

from collections import defaultdict
from typing import Any

import numpy as np

from rig.record.prices import Prices
from rig.record.reader import Record
from rig.record.schema import Call
from rig.results.rows import Row, total

COUNTS = ("prompt_tokens", "cached_tokens", "output_tokens")


def marked_calls(record: Record, rows: list[Row], baseline: list[Row]) -> list[dict[str, Any]]:
    """Each with its uncached tokens and, where the turns are fixed, the baseline's at that turn."""

    def turns(row: Row | None) -> list[Call]:
        calls = record.calls.get(row["attempt_id"], []) if row else []
        return [call for call in calls if call.kind == "agent"]

    found, paired = [], {(row["task"], row["repeat"]): row for row in baseline}
    for row in rows:
        ours, theirs = turns(row), turns(paired.get((row["task"], row["repeat"])))
        same_turns = row["source"] != "measured" and len(ours) == len(theirs)
        found += [
            {"task": row["task"], "call": call.call, "mark": call.mark}
            | {"uncached_tokens": _uncached(call)}
            | {"baseline_uncached_tokens": _uncached(theirs[i]) if same_turns else None}
            for i, call in enumerate(ours)
            if call.mark and not call.error
        ]
    return found


def _uncached(call: Call) -> int:
    return (call.prompt_tokens or 0) - (call.cached_tokens or 0)


def by_model(record: Record, prices: Prices | None) -> list[dict[str, Any]]:
    """The one that served most comes first."""
    usual, calls_of = record.manifest.study["model"], defaultdict(list)
    for attempt in record.attempts if record.manifest.proxied else ():
        for call in record.calls[attempt.attempt_id] if attempt.valid else ():
            calls_of[call.model].append(call)
    return [
        {"model": model, "calls": len(calls)}
        | {key: total(np.array([getattr(call, key) for call in calls], float)) for key in COUNTS}
        | {"cost": total(np.array([prices.bill(calls, usual)["cost"]])) if prices else None}
        for model, calls in sorted(calls_of.items(), key=lambda each: each[0] != usual)
    ]
