"""A proxy's trial: conversations that were given their policies at random. See docs/method.md.

Until a policy would act, the arms are alike, so only what comes after is compared. Its bill is the
product of two ratios. One is that to the same turns unedited, which has little noise. The other is
that of those unedited turns to the baseline's, which shows any extra calls.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any

import numpy as np

from rig.core.arrays import Floats
from rig.record.prices import Prices
from rig.record.proxy_text import usage_of
from rig.record.reader import Record
from rig.record.schema import EDIT_REFUSED, POLICY_FAILED, Call, TrialCall
from rig.record.unedited import Unedited
from rig.results.intervals import student_t

ERROR_RATE = 0.05
FEWEST = 5  # conversations of each arm
TIGHTEST_AT = 200  # conversations of both
NEWTON_STEPS = 6
MOST_FORESEEN = 100_000


@dataclass
class Family:
    """A conversation with its sub-agents, which all had one policy."""

    arm: str
    cost: float = 0
    unedited: float = 0
    calls: int = 0
    before: float = 0
    """Its cost until any of the trial's policies would have acted."""
    acted: bool = False
    calls_before: int = 0
    repeats: int = 0
    errors: int = 0


def families(record: Record, prices: Prices, model: str | None) -> list[Family]:
    found: dict[str, Family] = {}
    lines: list[tuple[Call, TrialCall]] = []
    valid = {attempt.attempt_id for attempt in record.attempts if attempt.valid}
    for attempt_id, calls in record.calls.items():
        for call in calls:
            if seen := record.trial.get((str(call.attempt_id), call.call)):
                family = found.setdefault(seen.family, Family(str(call.arm)))
                family.errors += bool(call.error or {EDIT_REFUSED, POLICY_FAILED} & {*seen.flags})
                if attempt_id in valid:
                    lines.append((call, seen))
    for call, seen, unedited in _as_unedited(sorted(lines, key=lambda each: each[0].start_s or 0)):
        family = found[seen.family]
        family.cost += (cost := prices.bill([call], model)["cost"])
        family.unedited += prices.bill([unedited], model)["cost"] if call.kind != "policy" else 0
        family.acted |= seen.acts
        family.before += 0 if family.acted else cost
        family.calls += call.kind == "agent"
        family.calls_before += call.kind == "agent" and not family.acted
        family.repeats += seen.repeats
    return [family for family in found.values() if family.unedited > 0]


def _as_unedited(calls: list[tuple[Call, TrialCall]]) -> Iterator[tuple[Call, TrialCall, Call]]:
    threads = defaultdict[object, dict[object, Unedited]](dict)
    for call, seen in calls:
        if call.kind != "agent" or not (usage := usage_of(call)):
            yield call, seen, call
            continue
        known, name = threads[seen.family, call.model], (call.attempt_id, call.conversation)
        if name not in known:  # after a restart or a rewind, it goes on from one of its family
            edited = seen.sent != seen.received
            earlier = (each for each in known.values() if edited and each.received <= seen.received)
            known[name] = copy(max(earlier, key=lambda each: each.received, default=Unedited()))
        life_s = seen.expiry_s or math.inf
        usage = known[name].of(usage, seen.received, seen.sent, call.start_s, life_s)
        yield call, seen, call.model_copy(update=usage.counts)


def radius(count: float, error_rate: float) -> float:
    """In standard deviations of one conversation. The mean of so many stays this near to the truth
    at every look: Robbins's normal mixture, as in Waudby-Smith and others, arXiv 2103.06476."""
    tuning = -2 * math.log(error_rate)
    grown = count * (tuning + math.log(tuning + 1)) / TIGHTEST_AT
    return math.sqrt((1 + 1 / grown) * math.log((grown + 1) / error_rate**2) / count)


def compare(base: Sequence[Family], arm: Sequence[Family], error_rate: float) -> dict[str, Any]:
    """Savings are shares of the whole bill. `settled` needs an interval on one side of zero."""
    found: dict[str, Any] = dict.fromkeys(["saving", "saving_ci", "more_calls", "more_calls_ci"])
    found |= dict.fromkeys(["saving_on_same_turns", "settled", "conversations_to_settle"])
    acted = [family for family in (*base, *arm) if family.acted and family.unedited > family.before]
    treated = np.array([family.arm != base[0].arm for family in acted] if base else [], bool)
    if min(treated.sum(), (~treated).sum()) < FEWEST:
        return found
    cost, unedited, calls, before, calls_before = np.array(
        [
            (
                f.cost - f.before,
                f.unedited - f.before,
                f.calls - f.calls_before,
                f.before,
                f.calls_before,
            )
            for f in acted
        ]
    ).T
    # The shares of the baseline's bill and calls that come after a policy would have acted.
    weight = cost[~treated].sum() / sum(family.cost for family in base)
    calls_weight = calls[~treated].sum() / sum(family.calls for family in base)
    known = np.log(before + 1e-3 * (before.mean() or 1))
    edits, noise = _ratio_to_unedited(cost, unedited, treated)
    length, length_noise = _growth(before, unedited, treated, known)
    more, calls_noise = _growth(calls_before, np.maximum(calls, 1), treated, known)

    def reach(noise: Floats, count: int) -> float:
        freedom = count * min(treated.mean(), 1 - treated.mean())
        return float(noise.std() * radius(count, error_rate) * student_t(round(freedom) - 2) / 1.96)

    change, count = edits + length, len(acted)
    half, calls_half = reach(noise + length_noise, count), reach(calls_noise, count)
    found["saving"], *found["saving_ci"] = (
        -weight * math.expm1(min(each, 9)) for each in (change, change + half, change - half)
    )
    found["more_calls"], *found["more_calls_ci"] = (
        calls_weight * math.expm1(min(each, 9))
        for each in (more, more - calls_half, more + calls_half)
    )
    found["saving_on_same_turns"] = -weight * math.expm1(edits)
    # A geometric mean counts short conversations as much as long ones, so the plain one must agree.
    if abs(change) > half and (change > 0) == (cost[treated].mean() > cost[~treated].mean()):
        return found | {"settled": "saves" if change < 0 else "loses"}
    while count < MOST_FORESEEN and reach(noise + length_noise, count) >= abs(change):
        count = math.ceil(1.05 * count)
    count = max(count, math.ceil(1.2 * len(acted)))
    needed = math.ceil((count / len(acted) - 1) * (len(base) + len(arm)))
    return found | {"conversations_to_settle": needed if count < MOST_FORESEEN else None}


def _ratio_to_unedited(cost: Floats, unedited: Floats, treated: Any) -> tuple[float, Floats]:
    """Its logarithm, less the baseline's, and each conversation's share in the error."""
    change, noise = 0.0, np.zeros(len(cost))
    for sign, side in ((1, treated), (-1, ~treated)):
        change += sign * math.log(cost[side].sum() / unedited[side].sum())
        shares = cost[side] / cost[side].sum() - unedited[side] / unedited[side].sum()
        noise[side] = sign * len(cost) * shares
    return change, noise


def _growth(before: Floats, after: Floats, treated: Any, known: Floats) -> tuple[float, Floats]:
    """The same for the factor by which a policy lengthens what comes `after` it acts. That is the
    one without which the arms' geometric means would be equal, given what was `known` before."""
    terms = np.column_stack([treated, np.ones(len(after)), known - known.mean()])
    weights, change = np.linalg.pinv(terms), 0.0
    for _ in range(NEWTON_STEPS):
        without = after * np.exp(-change * treated)
        values, slope = np.log(before + without), (without / (before + without))[treated].mean()
        fitted = weights @ values
        change += float(np.clip(fitted[0] / slope, -1, 1))
    return change, len(after) * weights[0] * (values - terms @ fitted) / slope


def describe_trial(record: Record, baseline: str, prices: Prices, own: bool) -> dict[str, Any]:
    """Prices that are not the recording's `own` stand for all of its models."""
    arms: dict[str, list[Family]] = {arm.name: [] for arm in record.manifest.arms}
    for family in families(record, prices, record.manifest.priced_model if own else None):
        arms[family.arm].append(family)
    error_rate, described = ERROR_RATE / (len(arms) - 1), []
    for name, some in arms.items():
        calls = sum(family.calls for family in some)
        described.append(
            {"name": name, "conversations": len(some), "acted": sum(f.acted for f in some)}
            | {"calls": calls, "cost": sum(family.cost for family in some)}
            | {"repeated_share": sum(f.repeats for f in some) / calls if calls else None}
            | {"errors": sum(family.errors for family in some)}
            | compare(arms[baseline], [] if name == baseline else some, error_rate)
        )
    return {"arms": described, "prices": prices.model_dump()}
