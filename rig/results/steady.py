"""A server's figures while all of its agents are at work, without the start and the end."""

from typing import Any

from rig.record.reader import Record
from rig.results.arm import describe_arm, percentile
from rig.results.figures import Key
from rig.results.rows import attempt_rows

FIGURES: tuple[Key, ...] = (
    "preemptions",
    "recomputed_tokens",
    "offloaded_tokens",
    "uncached_tokens",
    "achieved_rho",
)
TIMES: list[Key] = ["first_token_median_s", "first_token_p95_s", "attempts_per_hour", "energy_j"]
TIMES += ["net_energy_j"]


def steady_figures(record: Record, all_begun_s: float) -> dict[str, Any]:
    """Of a prediction with one arm and one block.

    The agents begin one by one, and at the end ever fewer are left. Times are taken from when all
    have begun and an attempt has ended, up to the last start of one. Counts are of the whole block.
    """
    rows = attempt_rows(record)
    arm, agents = describe_arm("", rows), rows[0]["concurrency"]
    found: dict[Any, Any] = {key: arm[key] for key in FIGURES} | {
        "agents": agents,
        "hit_rate": arm["coverage"],
        "preemptions": arm["preemptions"] / len(rows),
        "overflows": arm["statuses"].get("ContextOverflow", 0) / len(rows) or None,
    }
    times = {key: arm[key] for key in TIMES}
    if rows[0]["start_s"] is None or agents == 1:
        return found | times
    start_s = max(all_begun_s, min(row["end_s"] for row in rows))
    end_s = max(row["start_s"] for row in rows)
    calls = [call for each in record.calls.values() for call in each if not call.error]
    inside = [call for call in calls if start_s <= (call.start_s or 0) < end_s]
    if inside:
        waits = [call.first_token_s for call in inside]
        times["first_token_median_s"] = percentile(waits, 50)
        times["first_token_p95_s"] = percentile(waits, 95)
        times["attempts_per_hour"] = len(rows) * len(inside) / len(calls) * 3600 / (end_s - start_s)
    return found | times
