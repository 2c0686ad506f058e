"""`rig repeat`: runs the study in a bundle again, and compares the figures with the bundle's.

A bundle is a zip file of a run, with the code of its policies. It may come from a stranger.
"""

import json
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rig.core.errors import BadInput
from rig.core.files import BUNDLED, write_whole
from rig.measure.loop.job import Job
from rig.record.bundles import ABOUT, folder_of, kept_request_logs
from rig.record.load import read_record
from rig.record.reader import Record
from rig.record.schema import MANIFEST, TEMPLATE_FILE, ArmEntry, Attempt, Manifest, policy_file
from rig.record.sharing.redacted_record import OWN_FILES
from rig.record.trajectories import Trajectories
from rig.report.api import Results, load
from rig.report.tables.text import load_label
from rig.results.document import Point, Summary
from rig.results.figures import Key
from rig.settings.policy_text import links
from rig.settings.study import Load, ProtocolSettings
from rig.workflows import recorded, runs
from rig.workflows.bundled_tasks import FOLDER as TASKS_FOLDER
from rig.workflows.finish import finish

# A difference in these figures counts against the repeat. The varying ones are only shown.
EXACT_FIGURES: tuple[Key, ...] = (
    "attempts",
    "calls",
    "prompt_tokens",
    "cached_tokens",
    "output_tokens",
    "resolved",
    "score",
)
EXECUTABLE = 0o755
VARYING_FIGURES: tuple[Key, ...] = ("wall_s", "net_energy_j")


def repeat(
    path: Path,
    out: Path,
    inputs: Sequence[str],
    settings: Mapping[str, Any],
    allowed: Callable[[list[str]], bool],
) -> dict[str, Any]:
    """Run the bundle's study again into `out`, and return how the two runs compare.

    `allowed` is told what will be run, before any of it is, and may refuse. `inputs` are the
    recordings that a bundle of recorded turns lacks.

    A refusal raises BadInput, as does a proxy's recording. A run in `out` is resumed, and its
    report page is written. If faults spoil some attempts, it raises Incomplete and compares
    nothing.
    """
    folder = folder_of(path)
    record = read_record(folder)
    manifest = record.manifest
    if manifest.proxied:
        raise BadInput("a proxy's recording cannot be made again. Unpack it, and use rig replay.")
    about = json.loads((folder / ABOUT).read_bytes()) if (folder / ABOUT).is_file() else {}
    with tempfile.TemporaryDirectory() as scratch:
        study = _local_study(manifest, folder, Path(scratch))
        if about.get("own_tasks") and "tasks.source" not in settings:
            study["tasks"]["source"] = _unpacked_tasks(about["own_tasks"], folder, Path(scratch))
        if not allowed(_what_runs(manifest, study)):
            raise BadInput("nothing was run. Read the bundle, and if you trust it, add --yes.")
        job = _job(record, folder, study, inputs, settings, Path(scratch))
        repeated = finish(job, out)
    again = repeated.summary

    tasks_fingerprint = read_record(out).manifest.fingerprinted["tasks"]
    same_inputs = tasks_fingerprint == manifest.fingerprinted["tasks"]
    turns_came_from_bundle = manifest.kind.has_recorded_turns and not inputs
    cleaned = set(about.get("cleaned_recordings", ())) if turns_came_from_bundle else set()
    if cleaned >= {attempt.task for attempt in record.attempts}:
        figures = []
    elif cleaned:
        figures = _side_by_side(_without(folder, cleaned), _without(out, cleaned))
    else:
        figures = _side_by_side(load(folder).summary, again)
    tasks_were_cleaned = (about.get("own_tasks") or {}).get("changed_files") and not same_inputs
    protocol = ProtocolSettings.model_validate(manifest.study["protocol"])
    counts = [row for row in figures if row["figure"] in EXACT_FIGURES]
    differing = [row for row in counts if row["bundle"] != row["now"]]
    repeatable = [row for row in differing or counts if _is_repeatable(manifest, row["agents"])]

    def is_blurred(row: dict[str, Any]) -> bool:
        """Tell whether cleaning may have changed a count, also through a cache that was shared."""
        return bool(tasks_were_cleaned or (cleaned and protocol.shares_cache(row["agents"])))

    only_blurred_differ = bool(differing and repeatable) and all(map(is_blurred, repeatable))
    can_tell = bool(counts) and not only_blurred_differ
    return {
        "same_counts": not differing if can_tell else None,
        "expected_same": can_tell and bool(repeatable),
        "same_inputs": None if turns_came_from_bundle else same_inputs,
        "cleaned_recordings": len(cleaned),
        "tasks": len({attempt.task for attempt in record.attempts}),
        "figures": figures,
    }


def _is_repeatable(manifest: Manifest, agents: int) -> bool:
    """Tell whether the same inputs give the same counts, with so many agents at once."""
    # A live model's replies vary, and so do the hits of requests that overlap on a real server.
    return manifest.kind.is_predicted or (not manifest.kind.has_live_model and agents == 1)


def _without(folder: Path, tasks: set[str]) -> Summary:
    """Return a run's summary without the attempts at these tasks."""
    record = read_record(folder)
    attempts = [attempt for attempt in record.attempts if attempt.task not in tasks]
    return Results(replace(record, attempts=attempts), folders=[folder]).summary


def _unpacked_tasks(tasks: Mapping[str, Any], folder: Path, scratch: Path) -> str:
    """Copy the bundle's own tasks into `scratch`, and return their `tasks.source` there."""
    if tasks["left_out"]:
        raise BadInput("the bundle lacks its study's own tasks. Get them, and give --tasks FOLDER.")
    copy = Path(shutil.copytree(folder / TASKS_FOLDER, scratch / TASKS_FOLDER))
    programs = set(tasks["programs"])
    for file in copy.rglob("*"):
        if str(file.relative_to(scratch)) in programs:
            file.chmod(EXECUTABLE)
    # Only the last part of a name from a stranger's bundle is safe as a path.
    return str(copy / Path(tasks["source"]).name)


def _side_by_side(bundled: Summary, again: Summary) -> list[dict[str, Any]]:
    """Return a row for each of the bundle's figures at each of its loads, with its value now.

    That value is None if the repeat lacks the arm or the load.
    """
    arms_now = {
        (_load_of(point), arm["name"]): arm for point in _points(again) for arm in point["arms"]
    }
    rows: list[dict[str, Any]] = []
    for point in _points(bundled):
        label = None
        if sweep := bundled["sweep"]:
            label = load_label(sweep["over"], point[sweep["over"]])
        for arm in point["arms"]:
            arm_now = arms_now.get((_load_of(point), arm["name"]))
            place = {"arm": arm["name"], "load": label, "agents": point["concurrency"]}
            for key in (*EXACT_FIGURES, *VARYING_FIGURES):
                now = arm_now[key] if arm_now else None
                if arm[key] is not None or now is not None:
                    rows.append(place | {"figure": key, "bundle": arm[key], "now": now})
    return rows


def _points(summary: Summary) -> list[Point]:
    return summary["sweep"]["points"] if summary["sweep"] else [summary]


def _load_of(point: Point) -> Load:
    return Load(point["rho"], point["concurrency"], point["blocks"])


def _local_study(manifest: Manifest, folder: Path, scratch: Path) -> dict[str, Any]:
    """Return the stored study with the bundle's own files, less what named another machine.

    The server's address and the GPUs are that machine's. `engine.program` is reset too, since it
    may be a path there, and a stranger's bundle must not choose which program is started.
    """
    # A bundle has a placeholder for the folder of the files that come with the rig.
    escaped_folder = json.dumps(str(BUNDLED))[1:-1]
    study_json = json.dumps(manifest.study).replace(OWN_FILES, escaped_folder)
    study: dict[str, Any] = json.loads(study_json)
    study["engine"] |= {"url": None, "port": None, "program": "vllm"}
    study["meters"]["gpus"] = []
    if (folder / TEMPLATE_FILE).is_file():
        study["chat_template"] = str(folder / TEMPLATE_FILE)
    # `card` and `also_estimate` may name a card's file on the other machine. Neither is needed: a
    # prediction's estimate is in the stored profile, and any other changes no compared figure.
    study["card"] = None
    study["also_estimate"] = None
    # The manifest holds these two whole, and a study takes them as files.
    for key, stored in (("prices", manifest.prices), ("profile", manifest.profile)):
        study[key] = None
        if stored:
            write_whole(scratch / key, json.dumps(stored))
            study[key] = str(scratch / key)
    settings_by_arm = {arm["name"]: arm for arm in study["arms"]}
    study["arms"] = []
    for arm in manifest.arms:
        policy = _local_policy(arm, folder, scratch)
        arm_settings = settings_by_arm.get(arm.name, {})
        study["arms"].append(arm_settings | {"name": arm.name, "policy": policy})
    return study


def _local_policy(arm: ArmEntry, folder: Path, scratch: Path) -> str:
    """Return the arm's chain of policies, with each FILE.py replaced by the bundle's copy."""
    chain = links(arm.policy)
    for index, link in enumerate(chain):
        _, names_a_file, function = link.partition(".py:")
        if not names_a_file:
            continue
        file = folder / policy_file(arm.sources or arm.fingerprint, index)
        if not file.is_file():
            raise BadInput(f"the run did not store the code of '{arm.name}'.")
        own_modules = file.with_suffix("")
        if own_modules.is_dir():  # The policy can import its own modules only from beside it.
            together = shutil.copytree(own_modules, scratch / file.stem, dirs_exist_ok=True)
            file = Path(shutil.copy(file, together))
        chain[index] = f"{file}:{function}"
    return "+".join(chain)


def _what_runs(manifest: Manifest, study: dict[str, Any]) -> list[str]:
    """Return a phrase for each thing that the bundle would run, and that the user must trust."""
    phrases = []
    for arm in study["arms"]:
        if ".py" in arm["policy"]:
            phrases.append(f"the Python code of the arm '{arm['name']}', unconfined")
    for arm in study["arms"]:
        if any(link.partition(":")[0] == "via" for link in links(arm["policy"])):
            phrases.append(f"requests to a local port, for '{arm['name']}'")
    if not manifest.kind.is_predicted:
        flags = " ".join(study["engine"]["args"]) or "no flags"
        phrases.append(f"the engine {study['engine']['kind']} with {study['model']} and {flags}")
    if not manifest.kind.has_recorded_turns:
        sandbox = study["agent"]["sandbox"]
        phrases.append(f"the commands and tests of its tasks, with agent.sandbox={sandbox}")
    return phrases


def _job(
    record: Record,
    folder: Path,
    study: dict[str, Any],
    inputs: Sequence[str],
    settings: Mapping[str, Any],
    scratch: Path,
) -> Job:
    """Return the job that does again what the record holds: recorded turns, or else tasks."""
    manifest = record.manifest
    if manifest.kind.has_recorded_turns:
        paths = inputs or _write_recordings(record, folder, scratch / "recordings")
        predicting = manifest.kind.is_predicted
        untangle = not kept_request_logs(manifest)
        return recorded.make_job(paths, (), {**study, **settings}, predicting, untangle)
    # A job is named after its study's file. Only the last part of the name is safe as a path.
    study_file = scratch / f"{Path(manifest.name).name}.yaml"
    write_whole(study_file, json.dumps(study))
    job = runs.make_job(study_file, (), settings)
    # The run may have covered only some of the study's tasks, as under --limit or --shard.
    attempted = {attempt.task for attempt in record.attempts}
    tasks = [task for task in job.tasks if task in attempted]
    if tasks:
        job.tasks = tasks
    return job


def _write_recordings(record: Record, folder: Path, into: Path) -> list[Path]:
    """Write each task's recording as a file in `into`, and return the paths to read them from.

    They come from the bundle's trajectories, each of which holds its recording's whole history.
    """
    first_attempts: dict[str, Attempt] = {}
    for attempt in record.attempts:
        if attempt.valid and attempt.trajectory:
            first_attempts.setdefault(attempt.task, attempt)
    trajectories = Trajectories(folder)
    # Copies only served to keep more agents busy, and the new job makes its own.
    tasks = [task for task in record.manifest.tasks if not task.copy_of]
    lacks_a_task = any(task.id not in first_attempts for task in tasks)
    if kept_request_logs(record.manifest) or lacks_a_task:
        raise BadInput(
            f"the bundle lacks the recordings. Give them with --inputs. Its {MANIFEST} has their "
            "hashes."
        )
    for number, task in enumerate(tasks):
        trajectory = trajectories.of(first_attempts[task.id])
        # The names are padded so that they sort in the tasks' order.
        write_whole(into / f"{number:09d}.json", json.dumps(trajectory))
    return [into]
