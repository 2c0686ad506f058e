"""The checks of `rig verify`. Each holds a figure against a second way of knowing it."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from rig.core.grammar import counted
from rig.record.profile import Profile
from rig.record.reader import Record
from rig.record.schema import Block, Call
from rig.report.notes.disagreements import IDLE_DRIFT, IDLE_DRIFT_W, METERS_LIMIT
from rig.results.document import Summary, difference
from rig.results.figures import Compared
from rig.results.intervals import MIN_CLUSTERS, student_t
from rig.results.rows import Row, column, mean, total

# Up to six comparisons are subject to noise. With this confidence for each, a sound set-up fails
# any of them at most three times in a hundred.
CONFIDENCE = 0.995
HITS_LIMIT = 0.01
"""How far predicted counts may be off, as a share of the uncached tokens."""
TWINS_LIMIT = 0.01
"""How far two identical arms may differ beyond noise, as a share of the baseline's mean."""
PROFILE_LIMITS = {"model_s": 0.10, "net_energy_j": 0.05}
"""How far a profile's prediction may be off beyond noise, as a share of the measured mean."""
ESTIMATE = "the estimate of --card"
QUANTITIES = {"wall_s": "time", "model_s": "time", "net_energy_j": "energy"}
UNITS = {"wall_s": "s", "model_s": "s", "net_energy_j": "J above idle"}


@dataclass(frozen=True)
class Verdict:
    check: str
    status: Literal["pass", "fail", "left out", "note"]
    detail: str
    figures: dict[str, Any] = field(default_factory=dict)


def verdict(check: str, passed: bool, detail: str, **figures: Any) -> Verdict:
    """Return a pass or a fail. `figures` are the numbers behind it, for the findings' file."""
    return Verdict(check, "pass" if passed else "fail", detail, figures)


def counter_against_samples(rows: list[Row]) -> Verdict:
    """Check the card's energy counter against the energy that its power samples add up to."""
    check = "energy counter"
    counter = total(column(rows, "counter_j"))
    sampled = total(column(rows, "sampled_j"))
    if not counter or not sampled:
        lacking = "power samples" if counter else "energy counter"
        return Verdict(check, "left out", f"the card gave no {lacking} to compare with")
    off = counter / sampled - 1
    detail = f"{counter:,.0f} J, against {sampled:,.0f} J from the power samples"
    detail += f" ({off:+.1%}; the limit is {METERS_LIMIT:.0%})"
    return verdict(check, abs(off) <= METERS_LIMIT, detail, counter_j=counter, sampled_j=sampled)


def idle_drift(blocks: list[Block]) -> Verdict:
    """Check that the card's idle power stays level, since it is subtracted from the energy."""
    watts = [block.idle_w for block in blocks if block.idle_w is not None]
    if len(watts) < 2:
        return verdict("idle drift", False, "the card gave fewer than two readings of idle power")
    before, *after = watts
    limit = max(IDLE_DRIFT * min(watts), IDLE_DRIFT_W)
    detail = f"{before:.1f} W before load, and {min(after):.1f} to {max(after):.1f} W after it"
    detail += f" (the limit is a spread of {limit:.1f} W)"
    return verdict("idle drift", max(watts) - min(watts) <= limit, detail, idle_w=watts)


def hits_as_predicted(arm: str, measured: Record, predicted: Record) -> Verdict:
    """Check an arm's prompt and cached tokens against the cache model's, call by call.

    Predicted hits rest on that model, so this shows whether it holds for the user's engine.
    """
    check = f"hits under {arm}"
    measured_calls = _counts_by_call(measured, arm)
    predicted_calls = _counts_by_call(predicted, arm)
    shared = sorted(measured_calls.keys() & predicted_calls.keys())
    if not shared:
        return verdict(check, False, "no attempt was measured")
    # Each table has a row for each call, with its prompt tokens and its cached tokens.
    measured_counts = np.array([measured_calls[call] for call in shared])
    predicted_counts = np.array([predicted_calls[call] for call in shared])
    prompt_tokens, measured_hits = measured_counts.sum(axis=0)
    _, predicted_hits = predicted_counts.sum(axis=0)
    uncached_tokens = int(prompt_tokens - measured_hits)
    tokens_off = int(abs(measured_counts - predicted_counts).sum())
    equal_calls = (measured_counts == predicted_counts).all(axis=1).sum()
    detail = (
        f"the rig predicted {equal_calls} of {len(shared)} calls exactly: {predicted_hits:,} "
        f"cached tokens, against {measured_hits:,} measured"
    )
    agree = tokens_off <= HITS_LIMIT * uncached_tokens
    if tokens_off:
        detail += f". The check allows a difference of {HITS_LIMIT:.0%} of the uncached tokens"
    return verdict(check, agree, detail, measured=int(measured_hits), predicted=int(predicted_hits))


def _counts_by_call(record: Record, arm: str) -> dict[tuple[str, int], tuple[int, int]]:
    """Return the prompt and cached tokens of the arm's calls, by task and call number."""
    return {
        (attempt.task, call.call): (call.prompt_tokens or 0, call.cached_tokens or 0)
        for attempt in record.attempts
        if attempt.valid and attempt.arm == arm
        for call in record.calls[attempt.attempt_id]
    }


def twins_agree(summary: Summary, figure: Compared) -> Verdict:
    """Check that two arms with the same policy have the same tokens, and agree in `figure`.

    A difference between them comes from the set-up, and would pass for a policy's effect.
    """
    check = f"{QUANTITIES[figure]} of identical arms"
    (twin,) = summary["noise_floor"]
    if tokens := difference(twin, "uncached_tokens").delta:
        return verdict(check, False, f"they differ by {tokens:+,.1f} uncached tokens an attempt")
    delta, bounds, base = difference(twin, figure)
    if not bounds or not base:
        return _cannot_tell(check, twin["timed_pairs"])
    # The report's interval is one of 95%, which is too narrow for one check among several.
    freedom = twin["timed_pairs"] - 1
    _, high = bounds
    half_width = (high - delta) * student_t(freedom, CONFIDENCE) / student_t(freedom)
    interval = [delta - half_width, delta + half_width]
    agree = abs(delta) <= half_width + TWINS_LIMIT * abs(base)
    detail = (
        f"two runs of one policy differ by {abs(delta / base):.1%}. With this machine's noise, "
        f"up to {TWINS_LIMIT + abs(half_width / base):.1%} passes"
    )
    return verdict(check, agree, detail, delta=delta, interval=interval, mean=base)


def profile_holds(measured: list[Row], predicted: list[Row], figure: Compared) -> Verdict:
    """Check each arm's predicted mean of `figure` against the measured one.

    Both lists hold the conversations that the profile was not fitted to. The first arm ran twice.
    What its two runs differ by is noise, which no profile could predict.
    """
    check = f"predicted {QUANTITIES[figure]}"
    conversations = len({row["task"] for row in predicted})
    if conversations < MIN_CLUSTERS:
        return _cannot_tell(check, conversations)
    figures = {}
    for arm in dict.fromkeys(row["arm"] for row in predicted):
        measured_mean = mean(column([row for row in measured if row["arm"] == arm], figure))
        predicted_mean = mean(column([row for row in predicted if row["arm"] == arm], figure))
        if not measured_mean or predicted_mean is None:
            return verdict(check, False, f"the figure is unknown under {arm}")
        figures[arm] = {
            "replayed": measured_mean,
            "predicted": predicted_mean,
            "error": predicted_mean / measured_mean - 1,
        }
    limit = PROFILE_LIMITS[figure]
    noise = _noise_of_a_mean(measured, figure)
    words = "{predicted:.3g} {unit} predicted and {replayed:.3g} measured ({error:+.1%})"
    results = [
        f"{words.format(unit=UNITS[figure], **result)} under {arm}"
        for arm, result in figures.items()
    ]
    detail = f"a conversation has {'; '.join(results)}"
    detail += f". With this machine's noise, up to {limit + noise:.0%} passes"
    agree = all(abs(result["error"]) <= limit + noise for result in figures.values())
    return verdict(check, agree, detail, **figures)


def _noise_of_a_mean(rows: list[Row], figure: Compared) -> float:
    """Return how far, as a share, the means of two runs of these tasks may differ by chance."""
    runs = defaultdict(list)
    for row in rows:
        runs[row["arm"], row["task"]].append(row[figure])
    twice = np.array([values for values in runs.values() if len(values) == 2], float)
    differences = twice[:, 0] - twice[:, 1]
    # The true difference is zero, so no mean is estimated and no degree of freedom is lost.
    standard_error = np.sqrt(np.mean(differences**2) / len(twice))
    return float(student_t(len(twice), CONFIDENCE) * standard_error / abs(twice.mean()))


def _cannot_tell(check: str, conversations: int) -> Verdict:
    """Leave a check out, and do not fail it, when too few attempts were timed for an interval."""
    why = f"the machine was busy, and only {counted(conversations, 'conversations')} could be timed"
    return Verdict(check, "left out", f"{why}. Run it again when it is quiet")


def estimate_beside(rows: list[Row], calls: list[list[Call]], profile: Profile) -> Verdict:
    """Set the measured time and energy beside `profile`'s estimate, as a note that cannot fail.

    `profile` is the one that `--card` makes from a data sheet, so this shows how far to trust it.
    """
    estimate = profile.estimate([call for attempt_calls in calls for call in attempt_calls])
    figures: dict[str, Any] = {}
    parts = []
    keys: tuple[Compared, ...] = ("model_s", "net_energy_j")
    for key in keys:
        measured = total(column(rows, key))
        if not measured:
            continue
        error = estimate[key] / measured - 1
        figures[key] = {"measured": measured, "estimated": estimate[key], "error": error}
        parts.append(
            f"{estimate[key]:,.1f} {UNITS[key]} estimated and {measured:,.1f} measured "
            f"({error:+.0%}, where it claims {profile.margin(key):.0%})"
        )
    if not parts:
        return Verdict(ESTIMATE, "left out", "nothing was timed")
    return Verdict(ESTIMATE, "note", "; ".join(parts), figures)
