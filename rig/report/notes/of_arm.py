"""Finds what a reader must know about one arm: how its attempts ended, and what its policy did.

A row holds the figures of one attempt.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from statistics import fmean

from rig.core.notes import Note, note
from rig.record.kind import RunKind
from rig.record.reader import Record
from rig.record.schema import (
    BUSY_CPU,
    EDIT_REFUSED,
    NEAR_WINDOW,
    POLICY_BEHIND,
    POLICY_FAILED,
    ArmEntry,
    Manifest,
    tests_broke_off,
)
from rig.results.document import Arm
from rig.results.rows import Row

# Each of these flags already tells why a policy's edit was not sent.
NOT_APPLIED = {EDIT_REFUSED, NEAR_WINDOW, POLICY_BEHIND, POLICY_FAILED}
# Above these shares, an arm's figures tell more of the set-up than of its policy.
MOST_FORMAT_ERRORS = 1 / 3
MOST_AT_CALL_LIMIT = 1 / 2


def about_arm(arm: ArmEntry, rows: list[Row], record: Record) -> Iterator[Note]:
    """Yields the report's notes on one arm, which say where its figures could mislead."""
    if not rows:
        return
    kind = record.manifest.kind
    if never_acted(arm, rows, record):
        only_folds_tools = arm.policy.partition(":")[0] == "fold-tools"
        yield note("no_tools_to_fold" if only_folds_tools else "never_edited", arm=arm.name)
    yield from _about_evidence(arm, record.manifest)
    yield from _about_early_ends(arm.name, rows, kind)
    if kind.has_live_model:
        yield from _about_live_model(arm.name, rows)
    yield from _about_grades(arm.name, rows)
    yield from _about_measurement(arm, rows, kind)
    yield from _about_policy(arm.name, rows, kind)


def never_acted(arm: ArmEntry, rows: list[Row], record: Record) -> bool:
    """Tell whether an arm has a policy that left every prompt of its attempts as it was."""
    # A proxy's call that failed has no row, but its edit may be why it failed.
    if any(attempt.changed_prompts for attempt in record.attempts if attempt.arm == arm.name):
        return False
    return bool(arm.edits and rows) and not any(map(_had_an_effect, rows))


def _about_evidence(arm: ArmEntry, manifest: Manifest) -> Iterator[Note]:
    """Says whether `--live`, if it was given, has an arm's extra calls."""
    was_given = manifest.study.get("extra_calls") or manifest.study.get("did_worse")
    if not was_given or not arm.edits or manifest.kind.has_live_model:
        return
    is_measured = arm.name in manifest.live_calls
    yield note("live_extra_calls" if is_measured else "no_live_extra_calls", arm=arm.name)


def _had_an_effect(row: Row) -> bool:
    """Whether the policy changed a prompt, or another warning will say why it did not."""
    was_not_applied = NOT_APPLIED.intersection(row["flags"])
    return bool(row["changed_prompts"] or row["failure"] or was_not_applied)


def _about_early_ends(arm: str, rows: list[Row], kind: RunKind) -> Iterator[Note]:
    """Warns of attempts that were cut short, since they make an arm look cheaper.

    With fixed turns, such an attempt lacks calls that the other arms made, and is not compared.
    """
    fate = "charged as failures" if kind.has_live_model else "left out of the verdicts"
    statuses = Counter(row["status"] for row in rows)
    attempts = len(rows)
    if count := statuses["ContextOverflow"]:
        yield note("context_overflows", count=count, attempts=attempts, arm=arm, fate=fate)
    if failures := [row["failure"] for row in rows if row["failure"]]:
        yield note(
            "policy_crashes",
            count=len(failures),
            attempts=attempts,
            arm=arm,
            fate=fate,
            failure=failures[0],
        )
    if count := statuses["TimeExceeded"]:
        yield note("time_limit", count=count, attempts=attempts, arm=arm, fate=fate)


def _about_live_model(arm: str, rows: list[Row]) -> Iterator[Note]:
    """Warns where format errors or the limit on calls shaped the figures more than the policy."""
    errors = sum(row["format_errors"] or 0 for row in rows)
    calls = sum(row["calls"] for row in rows)
    agent_calls = calls - sum(row["policy_calls"] for row in rows)
    if errors > MOST_FORMAT_ERRORS * agent_calls:
        yield note("format_errors", count=errors, calls=calls, arm=arm)
    capped = sum(row["status"] == "LimitsExceeded" for row in rows)
    if capped > MOST_AT_CALL_LIMIT * len(rows):
        yield note("call_limit", count=capped, attempts=len(rows), arm=arm)


def _about_grades(arm: str, rows: list[Row]) -> Iterator[Note]:
    """Warns of attempts whose grade is missing, or may not reflect the work that they did."""
    attempts = len(rows)
    reasons = Counter(row["grade"] for row in rows)
    for reason, count in reasons.items():
        if reason and tests_broke_off(reason):
            yield note("tests_broke_off", count=count, attempts=attempts, arm=arm, reason=reason)
    if ungraded := [row for row in rows if row["patch"] and row["grade"] is None]:
        yield note("ungraded", count=len(ungraded), attempts=attempts, arm=arm)
    if count := reasons["malformed answer"]:
        yield note("malformed_answers", count=count, attempts=attempts, arm=arm)


def _about_measurement(arm: ArmEntry, rows: list[Row], kind: RunKind) -> Iterator[Note]:
    """Warns of what makes an arm's time, energy or prefill less sure than it looks.

    If no attempt has energy, that is no fault of this arm. An arm that was added later missed its
    turns with the others, which matters only on a real machine.
    """
    attempts = len(rows)
    metered = [row for row in rows if row["start_s"] is not None]
    unknown = sum(row["net_energy_j"] is None for row in metered)
    if 0 < unknown < len(metered):
        yield note("energy_partly_unknown", count=unknown, attempts=attempts, arm=arm.name)
    if arm.added_later and not kind.is_predicted:
        yield note("measured_later", arm=arm.name)
    flags = Counter(flag for row in rows for flag in row["flags"])
    del flags[BUSY_CPU]  # A busy processor has a warning of its own, about all arms.
    for flag, count in flags.items():
        yield note("flagged_attempts", count=count, attempts=attempts, arm=arm.name, flag=flag)
    if any(row["preemptions"] and row["recomputed_tokens"] is None for row in rows):
        yield note("preempted", arm=arm.name)


def _about_policy(arm: str, rows: list[Row], kind: RunKind) -> Iterator[Note]:
    """Tells where a policy's figures need care: filler answers, lost thinking and saved text.

    Filler keeps no facts, and text in files can be read back, so both overstate the lost facts.
    """
    if not kind.has_live_model and any(row["policy_calls"] for row in rows):
        yield note("filler_answers", arm=arm)
    if lost_tokens := sum(row["lost_thinking_tokens"] or 0 for row in rows):
        yield note("thinking_lost", arm=arm, tokens=lost_tokens / len(rows))
    if any(row["saved_files"] and row["lost_facts"] for row in rows):
        yield note("text_in_files", arm=arm)


def about_marks(arm: Arm) -> Iterator[Note]:
    """Tells what the calls cost that the arm's policy labelled with `history.mark`."""
    by_label = defaultdict(list)
    for call in arm["marks"]:
        by_label[call["mark"]].append(call)
    for label, calls in by_label.items():
        prefills = [call["uncached_tokens"] for call in calls]
        baseline_prefills = [call["baseline_uncached_tokens"] for call in calls]
        facts = {
            "arm": arm["name"],
            "mark": label,
            "mean": fmean(prefills),
            "least": min(prefills),
            "most": max(prefills),
        }
        if None in baseline_prefills:
            yield note("marked_calls", **facts)
        else:
            yield note("marked_calls_and_baseline", **facts, baseline=fmean(baseline_prefills))
