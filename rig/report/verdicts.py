"""The checks of `rig verify`. Each holds a figure against a second way of knowing it."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from rig.record.profile import Profile
from rig.record.reader import Record
from rig.record.schema import Block, Call
from rig.report.doubts import IDLE_DRIFT, IDLE_DRIFT_W, METERS_LIMIT
from rig.results.document import Summary, difference
from rig.results.figures import Compared
from rig.results.rows import Row, column, mean, total

HITS_LIMIT = 0.01
TWINS_LIMIT = 0.01
PROFILE_LIMITS = {"model_s": 0.10, "net_energy_j": 0.05}
ESTIMATE = "the estimate of --card"
UNITS = {"wall_s": "s", "model_s": "s", "net_energy_j": "J above idle"}


@dataclass(frozen=True)
class Verdict:
    check: str
    status: Literal["pass", "fail", "left out", "note"]
    detail: str
    figures: dict[str, Any] = field(default_factory=dict)


def verdict(check: str, passed: bool, detail: str, **figures: Any) -> Verdict:
    return Verdict(check, "pass" if passed else "fail", detail, figures)


def counter_against_samples(rows: list[Row]) -> Verdict:
    check = "energy counter"
    counter, sampled = (total(column(rows, figure)) for figure in ("counter_j", "sampled_j"))
    if not counter or not sampled:
        lacking = "power samples" if counter else "energy counter"
        return Verdict(check, "left out", f"the card gave no {lacking} to compare with")
    off = counter / sampled - 1
    detail = f"{counter:,.0f} J, against {sampled:,.0f} J from the power samples"
    detail += f" ({off:+.1%}; the limit is {METERS_LIMIT:.0%})"
    return verdict(check, abs(off) <= METERS_LIMIT, detail, counter_j=counter, sampled_j=sampled)


def idle_drift(blocks: list[Block]) -> Verdict:
    watts = [block.idle_w for block in blocks if block.idle_w is not None]
    if len(watts) < 2:
        return verdict("idle drift", False, "the card gave fewer than two readings of idle power")
    before, *after = watts
    limit = max(IDLE_DRIFT * min(watts), IDLE_DRIFT_W)
    detail = f"{before:.1f} W before load, and {min(after):.1f} to {max(after):.1f} W after it"
    detail += f" (the limit is a spread of {limit:.1f} W)"
    return verdict("idle drift", max(watts) - min(watts) <= limit, detail, idle_w=watts)


def hits_as_predicted(arm: str, measured: Record, predicted: Record) -> Verdict:
    sides = [_calls(record, arm) for record in (measured, predicted)]
    both = sorted(sides[0].keys() & sides[1].keys())
    if not both:
        return verdict(f"hits under {arm}", False, "no attempt was measured")
    ours, theirs = (np.array([side[call] for call in both]) for side in sides)
    uncached = int((ours[:, 0] - ours[:, 1]).sum())
    off = int(abs(ours - theirs).sum())
    equal, (_, hits), (_, expected) = (ours == theirs).all(axis=1), ours.sum(0), theirs.sum(0)
    return verdict(
        f"hits under {arm}",
        off <= HITS_LIMIT * uncached,
        f"{hits:,} cached tokens measured and {expected:,} predicted; {equal.sum()} of {len(both)} "
        f"calls are equal (the limit is {HITS_LIMIT:.0%} of the uncached tokens)",
        measured=int(hits),
        predicted=int(expected),
    )


def _calls(record: Record, arm: str) -> dict[tuple[str, int], tuple[int, int]]:
    return {
        (attempt.task, call.call): (call.prompt_tokens or 0, call.cached_tokens or 0)
        for attempt in record.attempts
        if attempt.valid and attempt.arm == arm
        for call in record.calls[attempt.attempt_id]
    }


def twins_agree(summary: Summary, figure: Compared) -> Verdict:
    """A difference that is tiny passes too, since one interval in twenty misses by chance."""
    check, (twin,) = f"identical arms, {UNITS[figure]}", summary["noise_floor"]
    delta, bounds, _ = difference(twin, figure)
    if not bounds or not (base := summary["arms"][0][figure]):
        return verdict(check, False, "too few pairs were measured on a quiet machine")
    agree = bounds[0] <= 0 <= bounds[1] or abs(delta / base) <= TWINS_LIMIT
    detail = f"they differ by {delta:+.3g} of {base:.3g} an attempt, with a 95% interval of "
    detail += f"{bounds[0]:+.3g} to {bounds[1]:+.3g}"
    if tokens := difference(twin, "uncached_tokens").delta:
        detail += f", and by {tokens:+,.1f} uncached tokens"
    return verdict(check, agree and not tokens, detail, delta=delta, interval=bounds, mean=base)


def profile_holds(measured: list[Row], predicted: list[Row], figure: Compared) -> Verdict:
    """Both hold the conversations that the profile was not fitted to."""
    check, limit, figures = f"profile, {UNITS[figure]}", PROFILE_LIMITS[figure], {}
    if not predicted:
        return verdict(check, False, "the machine was too busy to tell")
    for arm in dict.fromkeys(row["arm"] for row in predicted):
        real, guess = (
            mean(column([row for row in side if row["arm"] == arm], figure))
            for side in (measured, predicted)
        )
        if not real or guess is None:
            return verdict(check, False, f"the figure is unknown under {arm}")
        figures[arm] = {"replayed": real, "predicted": guess, "error": guess / real - 1}
    words = "{predicted:.3g} predicted and {replayed:.3g} replayed ({error:+.1%})"
    detail = "; ".join(f"{arm} {words.format(**found)}" for arm, found in figures.items())
    agree = all(abs(found["error"]) <= limit for found in figures.values())
    return verdict(check, agree, f"{detail}; the limit is {limit:.0%}", **figures)


def estimate_beside(rows: list[Row], calls: list[list[Call]], profile: Profile) -> Verdict:
    guess, parts = profile.estimate([call for each in calls for call in each]), []
    figures: dict[str, Any] = {}
    keys: tuple[Compared, ...] = ("model_s", "net_energy_j")
    for key in keys:
        if real := total(column(rows, key)):
            figures[key] = {
                "measured": real,
                "estimated": guess[key],
                "error": guess[key] / real - 1,
            }
            parts.append(
                f"{guess[key]:,.1f} {UNITS[key]} estimated and {real:,.1f} measured "
                f"({guess[key] / real - 1:+.0%}, where it claims {profile.margin(key):.0%})"
            )
    return Verdict(
        ESTIMATE, "note" if parts else "left out", "; ".join(parts) or "nothing was timed", figures
    )
