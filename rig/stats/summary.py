"""The document that `--json` prints, and from which the report is worded."""

from itertools import combinations
from typing import Any

import pandas as pd

from rig.errors import BadInput, unknown
from rig.record.reader import Record
from rig.stats.caveats import caveats
from rig.stats.contrast import contrast
from rig.stats.frames import SECONDS, TOKENS, attempt_frame, mean
from rig.stats.intervals import METHODS
from rig.stats.projection import study_hours

MEANS = ["calls", *TOKENS, "peak_prompt_tokens", *SECONDS, "energy_j", "net_energy_j"]
MEANS += ["kv_occupancy_s"]
COSTS = ["uncached_tokens", "wall_s", "energy_j", "net_energy_j"]


def summarize(
    record: Record, baseline: str | None = None, intervals: str = "jackknife"
) -> dict[str, Any]:
    manifest = record.manifest
    attempts = attempt_frame(record)
    valid = attempts[attempts["valid"]]
    arms = {arm.name: valid[valid["arm"] == arm.name] for arm in manifest.arms}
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
    return {
        "study": manifest.name,
        "model": manifest.study["model"],
        "engine": manifest.setup.conditions["engine"] if manifest.setup else None,
        "source": manifest.source,
        "fingerprint": manifest.fingerprint,
        "prices": None,
        "recordings": manifest.setup.details.get("recordings") if manifest.setup else None,
        "baseline": baseline,
        "arms": [_arm(name, frame) for name, frame in arms.items()],
        "contrasts": [
            contrast(name, arms[baseline], frame, live, intervals)
            for name, frame in arms.items()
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


def _arm(name: str, attempts: pd.DataFrame) -> dict[str, Any]:
    means = {figure: mean(attempts[figure]) for figure in MEANS}
    prompt, cached = means["prompt_tokens"], means["cached_tokens"]
    success = mean(attempts["resolved"])
    return {
        "name": name,
        "attempts": len(attempts),
        "resolved": int(attempts["resolved"].sum()) if success is not None else None,
        **means,
        "coverage": cached / prompt if prompt and cached is not None else None,
        # Failures are paid for too, so their cost is spread over the successes.
        "per_resolved": {
            cost: each / success if success and (each := means[cost]) is not None else None
            for cost in COSTS
        },
        "format_errors": int(attempts["format_errors"].sum()),
        "statuses": {str(k): int(n) for k, n in attempts["status"].value_counts().items()},
    }
