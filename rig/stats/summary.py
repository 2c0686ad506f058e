"""The document that `--json` prints, and from which the report is worded."""

from itertools import combinations
from typing import Any

from rig.errors import BadInput, unknown
from rig.record.reader import Record
from rig.stats.arm import describe_arm, rank
from rig.stats.caveats import caveats
from rig.stats.contrast import contrast
from rig.stats.intervals import METHODS
from rig.stats.prices import Prices
from rig.stats.projection import study_hours
from rig.stats.rows import Row, attempt_rows


def summarize(
    record: Record,
    baseline: str | None = None,
    intervals: str = "jackknife",
    prices: Prices | None = None,
) -> dict[str, Any]:
    manifest = record.manifest
    arms: dict[str, list[Row]] = {arm.name: [] for arm in manifest.arms}
    for row in attempt_rows(record, prices):
        arms[row["arm"]].append(row)
    baseline = baseline or manifest.arms[0].name
    if baseline not in arms:
        raise BadInput(f"--baseline: {unknown('arm', baseline, arms)}")
    if intervals not in METHODS:
        raise BadInput(unknown("kind of interval", intervals, METHODS))
    twins = [
        (first.name, second.name)
        for first, second in combinations(manifest.arms, 2)
        if first.fingerprint == second.fingerprint
    ]
    live = manifest.source == "measured"
    described = [describe_arm(name, rows) for name, rows in arms.items()]
    rank(described, ranked_by := "cost" if prices else "uncached_tokens", live)
    return {
        "study": manifest.name,
        "model": manifest.study["model"],
        "engine": manifest.setup.conditions["engine"] if manifest.setup else None,
        "source": manifest.source,
        "fingerprint": manifest.fingerprint,
        "prices": prices.model_dump() if prices else None,
        "ranked_by": ranked_by,
        "recordings": manifest.setup.details.get("recordings") if manifest.setup else None,
        "baseline": baseline,
        "arms": described,
        "contrasts": [
            contrast(name, arms[baseline], rows, live, intervals)
            for name, rows in arms.items()
            if name != baseline
        ],
        "intervals": intervals,
        "noise_floor": [
            contrast(second, arms[first], arms[second], live, intervals) | {"baseline": first}
            for first, second in twins
        ],
        "planned_attempts": len(manifest.tasks) * len(arms) * manifest.repeats,
        "study_hours": study_hours(record),
        "index_s": sum(p.build_s for p in record.preloads) if record.preloads else None,
        "invalid": [
            {"attempt_id": a.attempt_id, "arm": a.arm, "task": a.task, "reason": a.invalid_reason}
            for a in record.attempts
            if not a.valid
        ],
        **caveats(record, arms),
    }
