"""Runs, prepares and grades a study, for programs and for the command line.

A job is a study with the tasks that this process is to run. A shard (I, N) is every Nth task from
the Ith on, so that N machines can share a study.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rig.core.checklist import Checklist
from rig.core.errors import BadInput
from rig.core.grammar import counted
from rig.core.terminal import plain, say
from rig.measure.loop.job import Job
from rig.measure.machine import check_card
from rig.measure.meters.nvml import find_cards
from rig.record.folder import RunFolder
from rig.record.gate_decisions import seeded_order
from rig.record.load import read_merged, shards_in
from rig.record.reader import read_attempts, read_manifest
from rig.record.resume import differences
from rig.record.schema import MANIFEST
from rig.report.api import Results, load
from rig.settings.load import find_study, load_study, override
from rig.settings.study import PreloadSettings, Study
from rig.study.harbor_workload import HarborWorkload, needs_harbor
from rig.study.localization_workload import LocalizationWorkload
from rig.study.tasks.load import load_tasks
from rig.study.workload import TaskWorkload
from rig.workflows.finish import finish
from rig.workflows.planning import assumed_outlook, gate_warnings


def make_job(
    study: str | Path,
    policies: Sequence[str] = (),
    settings: Mapping[str, Any] | None = None,
    limit: int | None = None,
    shard: tuple[int, int] = (1, 1),
    only_to_plan: bool = False,
    agents: Sequence[str] = (),
) -> Job:
    """Load a study, and return the job for one shard of its first `limit` tasks.

    A job that is `only_to_plan` fetches no checkout, and leaves its warnings to the plan.

    It raises BadInput for a limit below 1, an empty shard or the simulated engine. Unless
    `only_to_plan`, it warns on standard error if a live comparison of arms is unlikely to reach a
    verdict on quality.
    """
    if limit is not None and limit < 1:
        raise BadInput(f"the limit must be at least 1, not {limit}.")
    loaded = load_study(study, settings, policies, agents)
    if loaded.engine.kind == "simulated":
        raise BadInput("a run needs a real engine. For the simulated one, use rig predict.")
    workload = _workload(loaded, fetch=not only_to_plan)
    tasks = _choose_tasks(loaded, workload, limit, shard)
    job = Job(plain(find_study(study).stem), loaded, workload, tasks)
    compares_quality = loaded.source == "measured" and len(loaded.arms) > 1
    if compares_quality and not only_to_plan:
        outlook = assumed_outlook(loaded, workload.tasks[:limit])
        for warning in gate_warnings(loaded, outlook):
            say(f"Warning: {warning}")
    return job


def _choose_tasks(
    study: Study, workload: TaskWorkload, limit: int | None, shard: tuple[int, int]
) -> list[str]:
    """Return the ids of the shard's share of the first `limit` tasks."""
    tasks = [task.id for task in workload.tasks]
    if limit and study.protocol.design == "fast":
        # The fast design takes its tasks in this order, so a pilot is the start of the study.
        tasks = seeded_order(tasks, study.protocol.seed)
    tasks = tasks[:limit]
    number, shards = shard
    tasks = tasks[number - 1 :: shards]
    if not tasks:
        raise BadInput(f"shard {number} of {shards} is empty: there are too few tasks.")
    return tasks


def folder_of_shard(name: str, shard: tuple[int, int]) -> Path:
    """Return a shard's default folder: its own, unless the study's folder holds a run already."""
    number, shards = shard
    study_folder = Path("runs", name)
    if shards == 1 or (study_folder / MANIFEST).exists():
        return study_folder
    return study_folder / f"shard-{number}-of-{shards}"


def _workload(study: Study, fetch: bool = True) -> TaskWorkload:
    """Return the workload for the study's kind of task. `fetch` allows fetching checkouts."""
    if study.tasks.kind == "localization":
        return LocalizationWorkload(study, fetch)
    tasks = load_tasks(study.tasks)
    if needs_harbor(study, tasks):
        return HarborWorkload(study, tasks)
    return TaskWorkload(study, tasks, study.agent)


def run(
    study: str | Path,
    *,
    out: str | Path | None = None,
    policies: Sequence[str] = (),
    settings: Mapping[str, Any] | None = None,
    limit: int | None = None,
    agents: Sequence[str] = (),
) -> Results:
    """Run a study's tasks under each of its policies on a real engine, and return the results.

    This is `rig.run`, the Python form of `rig run`. `study` is a YAML file or a bundled study's
    name. `policies` replace its arms, with `eager` put first as the baseline unless it is among
    them. Each of `agents` runs each policy. `settings` override the study's by dotted key, as
    `--set` does.

    It writes the record and report.html to `out`, or by default to runs/NAME, after the study's
    file. A second call resumes there, and makes only the attempts that the folder lacks.

    It raises BadInput for a wrong study, a folder that holds another study, or a policy that only
    ever crashes. If faults or crashes spoiled only some attempts, it raises Incomplete, which
    carries the results. Both are kinds of RigError.
    """
    return finish(make_job(study, policies, settings, limit, agents=agents), out)


def prepare(job: Job) -> dict[str, Any]:
    """Fetch and build what the job's tasks need, and return an account of it.

    This is `rig prepare`, which spares a later run the downloads and builds.
    """
    assert isinstance(job.workload, TaskWorkload)
    checks = Checklist(stop_at_failure=False)
    cards, _ = find_cards()
    check_card(job.study, cards, checks)
    # A failed check is only a warning, since the run may be for another machine.
    for finding in checks.findings:
        if finding.status == "failed":
            say(f"Warning: on this machine, {finding.detail}")
    return job.workload.prepare(job.tasks)


def grade(folder: Path, settings: Mapping[str, Any]) -> Results:
    """Grade what a folder's run left ungraded. `settings` say where things are on this machine.

    This is `rig grade`, for a run that was stopped early or that had `tasks.grade` off.

    It adds the grades to the folder, and returns the results of the whole run. It raises BadInput
    for recorded turns, and if the tasks or settings here are not the run's own.
    """
    shards = shards_in(folder)
    graded_before = len(read_merged(shards).grades)
    for shard in shards:
        _grade_shard(shard, settings)
    newly_graded = len(read_merged(shards).grades) - graded_before
    if newly_graded:
        say(f"Graded {counted(newly_graded, 'patches')}.")
    else:
        say("Every patch was graded already.")
    return load(folder)


def _grade_shard(folder: Path, settings: Mapping[str, Any]) -> None:
    """Grade one shard's patches, unless the tasks or settings here differ from its own."""
    manifest = read_manifest(folder)
    if manifest.proxied:
        raise BadInput(f"{folder} is a proxy's recording, which has no patches to grade.")
    if manifest.kind.has_recorded_turns:
        raise BadInput(f"{folder} holds {manifest.source} turns, which have no patches.")
    study = override(manifest.study, {**settings, "tasks.grade": True}, (), str(folder))
    # Grading needs no preload, which is the retrieved code that an agent starts with.
    workload = _workload(study.model_copy(update={"preload": PreloadSettings()}))
    current = study.result_settings() | {"tasks": workload.fingerprint()}
    # The template is left out, since `current` has no fingerprint of it and no grade needs it.
    stored = {key: value for key, value in manifest.fingerprinted.items() if key != "chat_template"}
    changes = differences(stored, current)
    if changes:
        raise BadInput(f"these are not the tasks and settings of {folder}: {changes}.")
    with RunFolder(folder) as store:
        attempted = sorted({attempt.task for attempt in read_attempts(folder)})
        workload.prepare_grading(attempted)
        workload.check(attempted, Checklist(stop_at_failure=True))
        workload.take_over(folder)  # This clears away what a dead run left behind.
        workload.grade(store)
