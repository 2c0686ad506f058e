"""Analyses a proxy's trial, in which conversations were given their policies at random.

A saving is one of total dollars. Until a policy would act, the arms are alike, so only the dollars
that come after that are compared. The unit of analysis is the family: a conversation with its
sub-agents. A user may look at any time and stop, so the intervals are confidence sequences, which
hold at every look. See "Trials" in docs/method.md.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from rig.core.arrays import Floats
from rig.record.prices import Prices
from rig.record.proxy_text import usage_of, was_cut_short
from rig.record.reader import Record
from rig.record.schema import EDIT_REFUSED, FELL_BACK, NO_SUMMARY, POLICY_FAILED, Call, TrialCall
from rig.record.unedited import Relayed, Unedited, hit_rate
from rig.results.intervals import student_t
from rig.wire.providers import rules_of

ERROR_RATE = 0.05
FEWEST = 5  # Each arm needs this many conversations in which a policy would have acted.
TIGHTEST_AT = 200  # The confidence sequence is tuned for this many conversations of both arms.
# The search for the size that would settle a trial starts at this multiple of the present size,
# grows by this factor, and gives up at this many conversations.
FIRST_GROWTH = 1.2
GROWTH_STEP = 1.05
MOST_FORESEEN = 100_000
NORMAL_95 = 1.96  # This normal quantile gives a 95% interval.
RUNAWAY = 10  # A conversation may cost this many times the mean, although none has so far.
# A refused edit is not among these, since the refusal is a call with an error of its own.
POLICY_FAULTS = {FELL_BACK, NO_SUMMARY, POLICY_FAILED}
NOT_EDITED = {EDIT_REFUSED, POLICY_FAILED}
# An arm breaks conversations if its share of those that end in an error is so many standard errors
# above the baseline's. That is more than the usual two, since a user may look at any time.
BREAKING_Z = 3
ANY_ERROR = re.compile(".")
SERVERS_ERROR = re.compile("HTTP")
KEYS = ("saving", "saving_ci", "more_calls", "more_calls_ci", "saving_on_same_turns", "settled")


class _Observed(NamedTuple):
    """A call, with what the trial noted about it."""

    call: Call
    note: TrialCall


@dataclass
class Family:
    """A conversation with its sub-agents, which all had one policy."""

    arm: str
    cost: float = 0
    unedited: float = 0
    """An estimate of what the same turns would have cost without the policy."""
    calls: int = 0
    before: float = 0
    calls_before: int = 0
    """Its cost and its calls until any of the trial's policies would have acted."""
    acted: bool = False
    """Whether any of the trial's policies would have acted."""
    repeats: int = 0
    """How many of its tool calls repeat an earlier one."""
    errors: int = 0
    last_error: str = ""
    """The error in which the agent's last request ended, if any."""
    passed_unedited: bool = False
    """Whether that request went unedited, as the server refused the edit or the policy failed."""
    has_tools: bool = False


def families(record: Record, prices: Prices, model: str | None) -> list[Family]:
    """Return the totals of each family. One whose every request failed has no `calls`."""
    by_id: dict[str, Family] = {}
    observed: list[_Observed] = []
    valid_attempts = {attempt.attempt_id for attempt in record.attempts if attempt.valid}
    recorded = [(call, key) for key, calls in record.calls.items() for call in calls]
    for call, attempt_id in sorted(recorded, key=lambda each: each[0].start_s or 0):
        note = record.trial.get((str(call.attempt_id), call.call))
        if not note:
            continue
        _count_faults(by_id.setdefault(note.family, Family(str(call.arm))), call, note)
        if attempt_id in valid_attempts or was_cut_short(call):
            observed.append(_Observed(call, note))

    unpriced_models = prices.minor_unpriced([each.call for each in observed], model)
    for (call, note), unedited in zip(observed, _as_unedited(observed), strict=True):
        family = by_id[note.family]
        if call.model not in unpriced_models:
            family.cost += prices.bill([call], model)["cost"]
            # Without the policy, its own calls would not have been made.
            if call.kind != "policy":
                family.unedited += prices.bill([unedited], model)["cost"]
        _count_call(family, call, note)
    return list(by_id.values())


def _count_faults(family: Family, call: Call, note: TrialCall) -> None:
    """Add what went wrong in a call to its family. The calls must come in the order of time."""
    if call.error or POLICY_FAULTS.intersection(note.flags):
        family.errors += 1
    if call.kind == "agent":
        family.last_error = call.error or ""
        family.passed_unedited = bool(NOT_EDITED.intersection(note.flags))


def _why_not_compared(base: Sequence[Family], arm: Sequence[Family]) -> str | None:
    """Return why an arm's bill says nothing of its policy, or None if it does.

    An agent that gives up spends less, and a policy whose edits never arrive is not being tested.
    """
    if _breaks_off_more(arm, than=base):
        return "breaks_off"
    if _breaks_off_more(base, than=arm):
        return "baseline_breaks_off"
    unedited = sum(family.passed_unedited for family in arm)
    if unedited >= FEWEST and unedited > sum(family.acted for family in arm) / 2:
        return "untested"
    return None


def _breaks_off_more(side: Sequence[Family], than: Sequence[Family]) -> bool:
    """Tell whether clearly more of one side's conversations end in an error than of the other's."""
    if not side or not than:
        return False
    # The server's errors are also counted alone, since clients that leave could hide them.
    for error in (ANY_ERROR, SERVERS_ERROR):
        ours = [bool(error.match(family.last_error)) for family in side]
        theirs = [bool(error.match(family.last_error)) for family in than]
        pooled = fmean(ours + theirs)
        standard_error = math.sqrt(pooled * (1 - pooled) * (1 / len(ours) + 1 / len(theirs)))
        if fmean(ours) - fmean(theirs) > BREAKING_Z * standard_error:
            return True
    return False


def _count_call(family: Family, call: Call, note: TrialCall) -> None:
    """Add a call to its family's counts. Its cost must have been added already."""
    family.acted |= note.acts
    family.has_tools |= note.has_tools
    family.repeats += note.repeats
    if call.kind == "agent" and not call.error:
        family.calls += 1
    if not family.acted:
        family.before = family.cost
        family.calls_before = family.calls


def _relayed(call: Call, note: TrialCall) -> Relayed | None:
    """Return what `Unedited` needs of a call, or None unless it is the agent's and has counts."""
    usage = usage_of(call)
    if call.kind != "agent" or not usage:
        return None
    rules = replace(rules_of(call.model), expiry_s=note.expiry_s or math.inf)
    return Relayed(usage, note.received, note.sent, call.start_s or 0, rules)


def _hit_rates(observed: Sequence[_Observed]) -> dict[object, float]:
    """Return, for each model, the share that its server hit of prompts that extend the last one.

    The estimate without edits assumes this rate, since a real server misses now and then.
    """
    by_model = defaultdict[object, dict[object, list[Relayed]]](lambda: defaultdict(list))
    for call, note in observed:
        if relayed := _relayed(call, note):
            by_model[call.model][call.attempt_id, call.conversation].append(relayed)
    return {model: hit_rate(conversations.values()) for model, conversations in by_model.items()}


def _as_unedited(observed: Sequence[_Observed]) -> Iterator[Call]:
    """Yield each call, with the counts that it would have had without any edit.

    They give the saving on the same turns, which leaves out any change in what the agent does.
    """
    hit_rates = _hit_rates(observed)
    # Each conversation has one estimator, kept with the others of its family and model.
    estimators = defaultdict[object, dict[object, Unedited]](dict)
    for call, note in observed:
        relayed = _relayed(call, note)
        if not relayed:
            yield call
            continue
        relatives = estimators[note.family, call.model]
        conversation = (call.attempt_id, call.conversation)
        if conversation not in relatives:
            earlier = _goes_on_from(relayed, list(relatives.values()))
            relatives[conversation] = copy(earlier) if earlier else Unedited(hit_rates[call.model])
        estimate = relatives[conversation].of(relayed)
        yield call.model_copy(update=estimate.counts)


def _goes_on_from(call: Relayed, relatives: list[Unedited]) -> Unedited | None:
    """Return the estimator of the conversation that this first call continues, if any.

    After a restart or a rewind, an edited call continues the longest history that fits in it.
    """
    by_length = {relative.last.received: relative for relative in relatives if relative.last}
    fitting = [length for length in by_length if length <= call.received]
    if not fitting or not call.removed:
        return None
    return by_length[max(fitting)]


def radius(count: float, error_rate: float) -> float:
    """Return how near a mean of `count` conversations stays to the truth, at every look.

    The unit is one conversation's standard deviation. This is Robbins's normal mixture, as in the
    asymptotic confidence sequence of Waudby-Smith and others, arXiv 2103.06476. With n for
    `count`, a for `error_rate` and v for the mixture's variance, the radius is

        sqrt((1 + 1 / (n·v)) · log((n·v + 1) / a²) / n)

    and v = (-2·log(a) + log(1 - 2·log(a))) / m makes it tightest near m conversations.
    """
    log_term = -2 * math.log(error_rate)
    n_times_v = count * (log_term + math.log(log_term + 1)) / TIGHTEST_AT
    return math.sqrt((1 + 1 / n_times_v) * math.log((n_times_v + 1) / error_rate**2) / count)


@dataclass
class _Ratio:
    """The arm's mean over the baseline's, with an interval that holds at every look."""

    base: Floats
    arm: Floats
    error_rate: float

    @property
    def value(self) -> float:
        return float(self.arm.mean() / self.base.mean())

    def bounds(self, times: float = 1) -> tuple[float, float]:
        """Return the interval, as it would be with `times` as many conversations like these.

        A few long conversations make most of a bill, and chance may have given them all to one
        arm, or to neither yet. So for each bound, one arm is given one more that runs away.
        """
        runaway = max(self.base.max(), self.arm.max(), RUNAWAY * self.base.mean())
        base_count = times * len(self.base)
        arm_count = times * len(self.arm)
        base_with_runaway = (base_count * self.base.mean() + runaway) / (base_count + 1)
        arm_with_runaway = (arm_count * self.arm.mean() + runaway) / (arm_count + 1)
        factor = math.exp(self._log_half_width(base_count, arm_count))
        low = self.arm.mean() / base_with_runaway / factor
        high = arm_with_runaway / self.base.mean() * factor
        return low, high

    def _log_half_width(self, base_count: float, arm_count: float) -> float:
        """Return half the width of the interval of the ratio's logarithm."""
        # An arm that has met no long conversation looks steadier than it is, so the larger of the
        # two coefficients of variation stands for both.
        variation = max(side.std(ddof=1) / side.mean() for side in (self.base, self.arm))
        # By the delta method, the logarithm of a mean of n has a variance of variation² / n.
        standard_error = variation * math.sqrt(1 / base_count + 1 / arm_count)
        count = base_count + arm_count
        critical_value = radius(count, self.error_rate) * math.sqrt(count)
        # The sequence is asymptotic, so it is widened as Student's t widens a normal interval.
        small_sample_factor = student_t(round(min(base_count, arm_count)) - 1) / NORMAL_95
        return float(standard_error * critical_value * small_sample_factor)

    def is_settled(self, times: float = 1) -> bool:
        """Tell whether the interval lies wholly on one side of 1."""
        low, high = self.bounds(times)
        return high < 1 or low > 1


def compare(base: Sequence[Family], arm: Sequence[Family], error_rate: float) -> dict[str, Any]:
    """Return an arm's saving and extra calls, as shares of the baseline's whole bill and calls.

    Every figure is None while there is too little to compare. `settled` needs the saving's
    interval to lie on one side of zero.
    """
    result: dict[str, Any] = dict.fromkeys([*KEYS, "conversations_to_settle"])
    base_acted = [family for family in base if family.acted]
    arm_acted = [family for family in arm if family.acted]
    if min(len(base_acted), len(arm_acted)) < FEWEST:
        return result
    cost_ratio = _Ratio(_later_costs(base_acted), _later_costs(arm_acted), error_rate)
    calls_ratio = _Ratio(_later_calls(base_acted), _later_calls(arm_acted), error_rate)
    samples = (cost_ratio.base, cost_ratio.arm, calls_ratio.base, calls_ratio.arm)
    if not all(sample.sum() > 0 for sample in samples):
        return result

    # The ratios cover only what comes after a policy acts, so each is scaled by that part's share
    # of the whole. What comes before is the same in both arms, so both tell how much that is.
    acted = len(base_acted) + len(arm_acted)
    cost_before = sum(family.before for family in (*base, *arm)) / acted
    calls_before = sum(family.calls_before for family in (*base, *arm)) / acted
    cost_share = float(cost_ratio.base.mean() / (cost_ratio.base.mean() + cost_before))
    calls_share = float(calls_ratio.base.mean() / (calls_ratio.base.mean() + calls_before))

    low, high = cost_ratio.bounds()
    result["saving"] = cost_share * (1 - cost_ratio.value)
    result["saving_ci"] = [cost_share * (1 - high), cost_share * (1 - low)]
    result["more_calls"] = calls_share * (calls_ratio.value - 1)
    result["more_calls_ci"] = [calls_share * (bound - 1) for bound in calls_ratio.bounds()]
    result["saving_on_same_turns"] = 1 - _cost_over_unedited(arm) / _cost_over_unedited(base)
    if cost_ratio.is_settled():
        result["settled"] = "saves" if high < 1 else "loses"
    elif times := _times_to_settle(cost_ratio):
        result["conversations_to_settle"] = math.ceil((times - 1) * (len(base) + len(arm)))
    return result


def _later_costs(side: Sequence[Family]) -> Floats:
    """Return each family's cost from the call at which a policy would have acted."""
    return np.array([family.cost - family.before for family in side])


def _later_calls(side: Sequence[Family]) -> Floats:
    """Return each family's number of calls from the one at which a policy would have acted."""
    return np.array([family.calls - family.calls_before for family in side], float)


def _cost_over_unedited(side: Sequence[Family]) -> float:
    """Return the cost over that of the same turns unedited, so arms of unequal work compare."""
    return sum(family.cost for family in side) / sum(family.unedited for family in side)


def _times_to_settle(ratio: _Ratio) -> float | None:
    """Return how many times as many conversations would settle the ratio, if it stayed as it is.

    It tells the user how much longer to run the trial. None means too many to foresee.
    """
    times = FIRST_GROWTH
    while times * (len(ratio.base) + len(ratio.arm)) < MOST_FORESEEN:
        if ratio.is_settled(times):
            return times
        times *= GROWTH_STEP
    return None


def describe_trial(record: Record, baseline: str, prices: Prices, own: bool) -> dict[str, Any]:
    """Return each arm's totals, and its comparison with the baseline.

    `own` says that the prices are the recording's own. Any others stand for all of its models.
    """
    all_families = families(record, prices, record.manifest.priced_model if own else None)
    agent_has_tools = any(family.has_tools for family in all_families if family.calls)

    def is_conversation(family: Family) -> bool:
        """Leave out the single requests without tools that an agent makes, as for a title."""
        return family.has_tools or family.calls > 1 or not agent_has_tools

    arms: dict[str, list[Family]] = {}
    for arm in record.manifest.arms:
        arms[arm.name] = [family for family in all_families if family.arm == arm.name]
    # This is Bonferroni's correction, for comparing each other arm with the baseline.
    error_rate = ERROR_RATE / (len(arms) - 1)
    described = []
    answered = {name: [each for each in arms[name] if each.calls] for name in arms}
    for name, members in answered.items():
        not_compared = None if name == baseline else _why_not_compared(arms[baseline], arms[name])
        calls = sum(family.calls for family in members)
        cost = sum(family.cost for family in members)
        totals = {
            "name": name,
            "conversations": sum(map(is_conversation, members)),
            "acted": sum(family.acted for family in members),
            "calls": calls,
            "cost": None if math.isnan(cost) else cost,
            "repeated_share": sum(family.repeats for family in members) / calls if calls else None,
            "errors": sum(family.errors for family in arms[name]),
            "broke_off": sum(bool(family.last_error) for family in arms[name]),
            "not_compared": not_compared,
            "passed_unedited": sum(family.passed_unedited for family in members),
        }
        # Compared with no families, an arm gets None for each figure.
        compared = [] if name == baseline or not_compared else members
        described.append(totals | compare(answered[baseline], compared, error_rate))
    return {"arms": described, "prices": prices.model_dump()}
