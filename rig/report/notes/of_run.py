"""Finds what a reader must know before quoting a run's figures.

A row holds the figures of one attempt. A load is a setting of ρ, of the number of agents at once
and of the cache's size, and a run that sweeps one of them has several.

With *fixed turns*, the agent's replies are scripted or recorded, and no live model chooses them.
The *gate* is the test of whether an arm does the tasks as well as the baseline.
"""

from collections.abc import Iterator, Sequence

from rig.core.notes import Note, note
from rig.record.load import MAY_DIFFER
from rig.record.profile import Profile
from rig.record.reader import Record
from rig.record.schema import ALONE, Manifest
from rig.report.notes import disagreements
from rig.report.notes.of_arm import about_arm
from rig.report.notes.of_profile import about_profile
from rig.results.quality import gate_of
from rig.results.rows import Row
from rig.settings.policy_text import links
from rig.settings.study import Load

RowsByArm = dict[str, list[Row]]
# What must be assumed of a policy where no live model shows what it would do.
ASSUMED = {
    "subagent": (
        "subagent is assumed to hand over each long result and nothing else, and its helper to "
        "report in one call. A live model may delegate more, and a helper may run commands."
    ),
    "self-forget": "Under self-forget, the script chooses when to forget, and what to keep.",
    "fork": "Under fork, each branch follows the same script, so this shows the cost and no gain.",
    "fold-tools": (
        "fold-tools assumes that the model calls a tool rightly from its name alone. Where it must "
        "first ask for the definition, each unfolding costs one call more."
    ),
    "split": "split assumes that the agent goes on after a handover as it did without one.",
    "via": (
        "via judges the prompts that the other proxy passed on. The agent never uses a tool that "
        "the proxy adds, and the proxy's own time is not in a prediction."
    ),
}


def about_run(
    record: Record, loads: dict[Load, RowsByArm], profile: Profile | None, dropped: Sequence[str]
) -> Iterator[Note]:
    """Gives the graver notes first. `dropped` are the arms that were stopped early as worse.

    The summary words them as its warnings and notes. A proxy's trial gives each arm different
    conversations on purpose, so it gets no warning of unequal tasks.
    """
    manifest = record.manifest
    arms: RowsByArm = {arm.name: [] for arm in manifest.arms}
    for rows_by_arm in loads.values():
        for name, rows in rows_by_arm.items():
            arms[name] += rows
    all_rows = [row for rows in arms.values() for row in rows]

    yield from _about_source(record)
    yield from _about_setup(record)
    for arm in manifest.arms:
        yield from about_arm(arm, arms[arm.name], record)
    for name, rows in arms.items():
        yield from disagreements.missed_hits(name, rows, record)
    yield from disagreements.withheld_times(all_rows)
    yield from disagreements.energy_meters(all_rows, manifest.kind)
    yield from disagreements.idle_drift(record)
    if profile:
        yield from about_profile(manifest, profile, all_rows)
    yield from _about_assumptions(manifest)
    if manifest.is_fast:
        yield from _about_fast_design(record, arms, dropped)
    yield from _about_loads(manifest)
    yield from disagreements.beside_provider(record, arms[manifest.arms[0].name])
    yield from _about_missing_pauses(manifest)
    if not manifest.is_trial and not _have_the_same_tasks(loads, dropped):
        yield note("unequal_tasks")


def _about_source(record: Record) -> Iterator[Note]:
    """Says how the figures came about, unless a live model gave them, and if arms shared hits."""
    kind = record.manifest.kind
    if kind.is_predicted and kind.has_providers_counts:
        yield note("predicted_from_counts")
    elif kind.is_predicted:
        yield note("predicted")
    elif kind.has_recorded_turns:
        yield note("replayed")
    elif not kind.has_live_model:
        yield note("scripted")
    if any(attempt.valid and attempt.shared_its_cache for attempt in record.attempts):
        yield note("arms_shared_a_cache")


def _about_setup(record: Record) -> Iterator[Note]:
    """Passes on what each start of the engine stored, unless it measured nothing."""
    used = {block.start for block in record.blocks}
    starts = [start for start in record.starts if start.start in used]
    for start in starts:
        yield from start.caveats
    machines = {str([start.conditions.get(key) for key in MAY_DIFFER]) for start in starts}
    if len(machines) > 1:
        yield note("mixed_hardware")
    if unparsed := sum(preload.unparsed_files for preload in record.preloads):
        yield note("unparsed_files", files=unparsed)
    if record.waits:
        seconds = sum(wait.seconds for wait in record.waits)
        yield note("waits", waits=len(record.waits), seconds=seconds)


def _have_the_same_tasks(loads: dict[Load, RowsByArm], dropped: Sequence[str]) -> bool:
    """Whether each arm has made the same attempts under each load. A dropped arm need not."""
    sets_of_attempts = set()
    for rows_by_arm in loads.values():
        for name, rows in rows_by_arm.items():
            if name not in dropped:
                sets_of_attempts.add(frozenset((row["task"], row["repeat"]) for row in rows))
    return len(sets_of_attempts) <= 1


def _about_fast_design(record: Record, arms: RowsByArm, dropped: Sequence[str]) -> Iterator[Note]:
    """The fast design makes many attempts at once, and times only a sample, by replaying it."""
    rows = [row for rows in arms.values() for row in rows]
    tasks = {row["task"] for row in rows}
    judged = tasks.intersection(gate_of(record).order or ())
    if len(judged) < len(tasks):
        yield note("gate_behind", judged=len(judged), tasks=len(tasks))
    for name in dropped:
        yield note("arm_dropped", arm=name, tasks=len(arms[name]))
    if not any(row["start_s"] for row in rows):
        yield note("no_replays")
        return
    yield note("replayed_sample", attempts=len(rows), timed=sum(row["timed"] for row in rows))
    calls = [call for row in rows for call in record.calls.get(row["attempt_id"], ())]
    yield note("shared_calls", calls=len(calls), shared=sum(call.shared for call in calls))


def _about_assumptions(manifest: Manifest) -> Iterator[Note]:
    """Says what fixed turns assume of each policy whose effect depends on the model's choices."""
    if manifest.kind.has_live_model:
        return
    used = {link.partition(":")[0] for arm in manifest.arms for link in links(arm.policy)}
    for policy, assumption in ASSUMED.items():
        if policy in used:
            yield note("policy_assumes", assumption=assumption)


def _about_loads(manifest: Manifest) -> Iterator[Note]:
    """Says under which load the table was made. It shows the first."""
    shown = manifest.loads[0]
    if manifest.at_logged_times:
        yield note("at_logged_times")
    if shown.rho < 1 and manifest.kind.has_providers_counts:
        yield note("cache_taken_away", rho=shown.rho)
    elif shown.rho < 1:
        yield note("cache_kept_by_chance", rho=shown.rho)
    if shown.concurrency > 1:
        yield from _about_agents_at_once(manifest, shown.concurrency)
    # A live model makes other calls each time, so its attempts alone are no reference.
    is_live_sweep = manifest.kind.has_live_model and len(manifest.loads) > 1
    if ALONE not in manifest.loads or is_live_sweep:
        yield note("achieved_rho")


def _about_agents_at_once(manifest: Manifest, agents: int) -> Iterator[Note]:
    """Says how the agents shared the cache and the time, which changes what the table means."""
    protocol = manifest.study.get("protocol", {})
    if protocol.get("cache_scope") == "attempt":
        yield note("nothing_shared")
    is_predicted = manifest.kind.is_predicted
    if is_predicted and protocol.get("take_turns"):
        yield note("taking_turns", agents=agents)
    elif is_predicted and not manifest.profile:
        yield note("at_once_without_times", agents=agents)
    else:
        yield note("at_once", agents=agents)


def _about_missing_pauses(manifest: Manifest) -> Iterator[Note]:
    """A hosted cache expires in a pause, so logs that show none make it look too good."""
    is_hosted = manifest.study.get("engine", {}).get("hosted")
    if not manifest.setup or not is_hosted or manifest.study["protocol"]["tool_pause_s"]:
        return
    if untimed := manifest.setup.details["recordings"]["without_times"]:
        yield note("no_timestamps", recordings=untimed)
