"""`rig bundle`: packs a run into a zip file that a reviewer can check or run again.

A bundle holds a copy of the record with secrets removed, the tables computed from that copy, and a
bundle.json with versions and hashes. Its text, which may be left out, is the conversations, the
patches and the tests' logs. A lost fact is a piece of that text which a policy hid from the model.
"""

import json
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from stat import S_IXUSR
from typing import Any

from rig.core.errors import BadInput
from rig.core.files import write_whole
from rig.measure.machine import describe_host
from rig.record import schema
from rig.record.bundles import ABOUT, hash_of, kept_request_logs, start_in
from rig.record.load import read_record, shards_in
from rig.record.reader import Record, read_lines
from rig.record.sharing.redacted_record import RedactedRecord
from rig.record.trajectories import Packer
from rig.report.api import load
from rig.report.exports.files import table_files
from rig.workflows.bundled_tasks import OwnTasks, own_tasks

# Attempts are not listed here, since their lines change with their trajectories.
COPIED_LINES: tuple[type[schema.Line], ...] = (
    schema.Start,
    schema.Block,
    schema.Call,
    schema.Grade,
    schema.Preload,
    schema.Wait,
    schema.Burst,
    schema.KvSample,
    schema.PowerSample,
    schema.RequestText,
    schema.Unrecorded,
    schema.TrialCall,
    schema.Replay,
)
CODE_CHANGED = "files of a policy that lost some of this, and may now behave otherwise"
OWNER_ONLY = 0o600  # Only its owner may read a bundle that holds conversations.
FOLDERS_ALWAYS_PACKED = ("policies", "inputs")
FOLDERS_OF_TEXT = ("patches", "predictions", "test-logs")
BLANK_TEXT_FIELDS: dict[type[schema.Line], dict[str, Any]] = {
    schema.Preload: {"text": ""},
    schema.RequestText: {"texts": {}, "sent": None, "received": None, "reply": None},
}
FileParts = Iterator[tuple[str, str]]
"""Each item is a file's name and some content. The parts of one file are joined in order."""


def bundle(folder: Path, out: Path, text: bool) -> dict[str, Any]:
    """Write the run's bundle to `out`, and return what its bundle.json says, less the hashes.

    Without `text`, the conversations, patches and tests' logs are left out. It raises BadInput for
    a folder of shards, and if `out` exists and is no bundle of this run.
    """
    shards = shards_in(folder)
    if shards != [folder]:
        raise BadInput(f"a bundle holds one shard. Make one of each, such as {shards[0]}.")
    record = read_record(folder)
    start_ids = [start.start for start in record.starts]
    # Only an earlier bundle of this run may be overwritten. It is known by the id of a start.
    if out.exists() and start_in(out) not in start_ids:
        raise BadInput(
            f"{out} is there already, and is no bundle of this run. Choose another --out."
        )
    clean = RedactedRecord(record, [folder])
    has_recordings = record.manifest.kind.has_recorded_turns
    out.parent.mkdir(parents=True, exist_ok=True)
    # The zip file is made beside `out` and then renamed, so `out` is never half written.
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=".bundle-") as scratch:
        copy = Path(scratch, "run")
        _write_parts(copy, _clean_files(folder, record, clean, text))
        tasks = own_tasks(record.manifest, text)
        about_tasks = _pack_tasks(tasks, copy, clean) if tasks else None
        tables = table_files(load(copy).summary, read_record(copy))
        for name, content in tables.items():
            write_whole(copy / "tables" / name, content)
        about = _about(clean, text) | {"own_tasks": about_tasks}
        about["cleaned_recordings"] = sorted(clean.changed_tasks) if has_recordings else []
        about["needs_inputs"] = has_recordings and (not text or kept_request_logs(record.manifest))
        archive = Path(scratch, "zip")
        _write_zip(archive, copy, about)
        if text:
            archive.chmod(OWNER_ONLY)
        archive.replace(out)
    return about


def _pack_tasks(tasks: OwnTasks, copy: Path, clean: RedactedRecord) -> dict[str, Any]:
    """Write the user's own tasks into the copy without their secrets, and say what was written."""
    texts = {}
    for name, file in tasks.files.items():
        with suppress(UnicodeDecodeError):
            texts[name] = file.read_bytes().decode()
    clean.redactor.learn(list(texts.values()))
    changed_files = 0
    for name, file in tasks.files.items():
        content = file.read_bytes()
        cleaned = clean.redactor.text(texts[name]).encode() if name in texts else content
        changed_files += cleaned != content
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        (copy / name).write_bytes(cleaned)
    return {
        "source": tasks.source,
        "left_out": tasks.left_out,
        "files": len(tasks.files),
        "binary_files": len(tasks.files) - len(texts),
        "changed_files": changed_files,
        # Unpacking a zip file drops the permissions.
        "programs": [name for name, file in tasks.files.items() if file.stat().st_mode & S_IXUSR],
    }


def _write_parts(folder: Path, parts: FileParts) -> None:
    """Append each part to its file in the folder."""
    for name, content in parts:
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a", encoding="utf-8", errors="replace", newline="") as file:
            file.write(content)


def _write_zip(archive: Path, folder: Path, about: dict[str, Any]) -> None:
    """Zip the folder's files, after a bundle.json that holds `about` and each file's hash.

    The hashes are checked when the bundle is opened, to find damage.
    """
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    hashes = {str(path.relative_to(folder)): hash_of(path) for path in files}
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as packed:
        packed.writestr(ABOUT, json.dumps(about | {"files": hashes}, indent=2))
        for path in files:
            packed.write(path, path.relative_to(folder))


def _about(clean: RedactedRecord, text: bool) -> dict[str, Any]:
    """Return the run's versions and inputs, and how much of each kind was removed so far."""
    manifest = clean.record.manifest
    details = manifest.setup.details if manifest.setup else {}
    conditions = manifest.setup.conditions if manifest.setup else {}
    return {
        "study": manifest.name,
        "text": text and manifest.fingerprinted.get("text", True),  # A proxy may have kept none.
        "versions": {
            "python": details.get("python"),
            "rig_commit": details.get("rig_commit"),
            "packages": details.get("packages"),
            "engine": conditions.get("engine"),
        },
        "bundled_with": describe_host()["packages"],
        "inputs": {
            "tasks": manifest.fingerprinted.get("tasks"),
            "chat_template": manifest.fingerprinted.get("chat_template"),
            "model_revision": conditions.get("model_revision"),
            "tokenizer": conditions.get("tokenizer"),
            "recordings": {task.id: task.content for task in manifest.tasks if task.content},
        },
        "removed": {kind: count for kind, count in clean.redactor.found.items() if count > 0},
    }


def _clean_files(folder: Path, record: Record, clean: RedactedRecord, text: bool) -> FileParts:
    """Yield the files of the clean copy. Only known files are packed, and so nothing unchecked."""
    plain_files = _read_plain_files(folder, clean, text)
    yield from _scrubbed(plain_files, clean)
    manifest = clean.record.manifest
    if manifest.proxied:
        # A proxy's tasks and attempts are made from its calls whenever the record is read.
        manifest = manifest.model_copy(update={"tasks": []})
    else:
        yield from _attempt_files(record, clean, text)
    if not text:
        # A project's name is that of a folder in the logs.
        tasks = [task.model_copy(update={"project": None}) for task in manifest.tasks]
        manifest = manifest.model_copy(update={"tasks": tasks})
    yield schema.MANIFEST, manifest.model_dump_json(indent=2)

    policy_code = "".join(content for name, content in plain_files.items() if _is_policy_file(name))
    for kind in COPIED_LINES:
        for line in read_lines(folder, kind):
            if not text:
                line = _without_text(line, policy_code)
            yield _as_part(clean.line(line))
    for (_, patch), grade in clean.record.grades.items():
        # In an earlier release's folder, no file holds the grade of a crash, which has no patch.
        if not patch:
            yield _as_part(grade)


def _read_plain_files(folder: Path, clean: RedactedRecord, text: bool) -> dict[str, str]:
    """Return the content of the files to pack that are not lines of the record, by clean name."""
    subfolders = list(FOLDERS_ALWAYS_PACKED)
    if text:
        subfolders += FOLDERS_OF_TEXT
    contents = {}
    for subfolder in subfolders:
        for path in sorted((folder / subfolder).rglob("*")):
            if path.is_file() and not path.is_symlink() and path.suffix != ".pyc":
                name = clean.file_name(str(path.relative_to(folder)))
                contents[name] = path.read_bytes().decode(errors="replace")
    return contents


def _scrubbed(plain_files: dict[str, str], clean: RedactedRecord) -> FileParts:
    """Yield each file without its secrets, and count the policies' files that this changed."""
    redactor = clean.redactor
    redactor.learn(list(plain_files.values()))
    for name, content in plain_files.items():
        cleaned = redactor.text(content)
        yield name, cleaned
        # The count is entered even at zero, which sets its place in the list of what was removed.
        redactor.found.setdefault(CODE_CHANGED, 0)
        if _is_policy_file(name) and cleaned != content:
            redactor.found[CODE_CHANGED] += 1


def _is_policy_file(name: str) -> bool:
    """Tell whether a file is a policy's code, which `rig repeat` runs and redaction may break."""
    return name.startswith("policies")


def _as_part(line: schema.Line) -> tuple[str, str]:
    """Return the name of the line's file, and the line as JSON."""
    return line.file, json.dumps(line.model_dump(mode="json")) + "\n"


def _without_text(line: schema.Line, policy_code: str = "") -> schema.Line:
    """Return a copy of the line with nothing that could quote a conversation.

    A fault's message may quote one after its first colon. So may a policy's label for a call,
    unless it stands in the policy's code.
    """
    changes = dict(BLANK_TEXT_FIELDS.get(type(line), {}))
    if isinstance(line, schema.Wait):
        changes["reason"] = _before_colon(line.reason)
    elif isinstance(line, schema.Attempt):
        if line.invalid_reason:
            changes["invalid_reason"] = _before_colon(line.invalid_reason)
        if line.failure:
            changes["failure"] = _before_colon(line.failure)
    elif isinstance(line, schema.Call) and line.mark and line.mark not in policy_code:
        changes["mark"] = "a policy's label"
    return line.model_copy(update=changes)


def _before_colon(message: str) -> str:
    """Return a fault's message without its details, which may quote a conversation."""
    return message.partition(":")[0]


def _attempt_files(record: Record, clean: RedactedRecord, text: bool) -> FileParts:
    """Yield the attempts' trajectories if the text is packed, and then the attempts' lines."""
    changes_by_attempt: dict[str, dict[str, Any]] = {}
    if text:
        packer = Packer()
        pairs = zip(record.attempts, clean.record.attempts, strict=True)
        for original, attempt in sorted(pairs, key=lambda pair: pair[0].task):
            if not attempt.trajectory:
                continue
            trajectory = clean.trajectory(attempt)
            name = attempt.trajectory
            if name == schema.PackedViews.file:
                yield _as_part(packer.pack(attempt, trajectory))
            else:
                name = f"trajectories/{attempt.attempt_id}.traj.json"
                yield name, json.dumps(trajectory)
            changes_by_attempt[attempt.attempt_id] = {
                "trajectory": name,
                "lost_facts": _clean_lost_facts(original.lost_facts, trajectory),
            }
    yield schema.Attempt.file, ""  # The file is made even if there is no attempt.
    for attempt in clean.record.attempts:
        changes = changes_by_attempt.get(attempt.attempt_id, {"trajectory": None})
        line = attempt.model_copy(update=changes)
        yield _as_part(line if text else _without_text(line))


def _clean_lost_facts(
    lost_facts: list[dict[str, Any]], clean_trajectory: dict[str, Any]
) -> list[dict[str, Any]]:
    """Return the lost facts, with each left blank unless the clean trajectory still holds it.

    A fact that is no longer there may be a secret that was removed from the trajectory.
    """
    if not lost_facts:
        return []
    contents = []
    for conversation in [clean_trajectory, *clean_trajectory.get("conversations", ())]:
        contents += [message.get("content") or "" for message in conversation["messages"]]
    clean_text = "\n".join(contents)
    return [fact if fact["fact"] in clean_text else fact | {"fact": ""} for fact in lost_facts]
