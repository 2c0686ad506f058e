"""Packs a run for a reviewer."""

import hashlib
import json
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from rig.api.results import load
from rig.core.errors import BadInput
from rig.core.files import BUNDLED, write_whole
from rig.record import schema
from rig.record.bundles import ABOUT
from rig.record.reader import Record, read_lines, read_record
from rig.record.scrub import HOST, Scrubber
from rig.record.trajectories import Packer, Trajectories
from rig.report.export import table_files
from rig.runner.host import describe_host
from rig.study.load import PATH_KEYS
from rig.study.policy_text import links

OWN_FILES = "<prefix-rig>"  # stands for the folder of the bundled studies, tasks and templates
LINES: tuple[type[schema.Line], ...] = (schema.Start, schema.Block, schema.Call, schema.Grade)
LINES += (schema.Preload, schema.Wait, schema.Burst, schema.KvSample, schema.PowerSample)
LINES += (schema.Relayed,)
WITH_TEXT = ("patches", "predictions", "test-logs")
WITHOUT_TEXT: dict[type[schema.Line], dict[str, Any]] = {
    schema.Preload: {"text": ""},
    schema.Relayed: {"texts": {}, "sent": None, "received": None, "reply": None},
}


def bundle(folder: Path, out: Path, text: bool) -> dict[str, Any]:
    """Write the zip file, and give what its bundle.json says."""
    if out.is_dir() or (out.exists() and not zipfile.is_zipfile(out)):
        raise BadInput(f"{out} is there already, and is no bundle. Choose another --out.")
    record = read_record(folder)
    scrubber = Scrubber(_paths(record), _hosts(record))
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=".bundle-") as scratch:
        copy = Path(scratch, "run")
        for name, content in _files(folder, record, scrubber, text):
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            with (copy / name).open("a", encoding="utf-8", errors="replace", newline="") as file:
                file.write(content)
        for name, content in table_files(load(copy).summary, read_record(copy)).items():
            write_whole(copy / "tables" / name, content)
        files = sorted(path for path in copy.rglob("*") if path.is_file())
        about = _about(record, scrubber, text)
        hashes = {
            str(f.relative_to(copy)): hashlib.sha256(f.read_bytes()).hexdigest() for f in files
        }
        with zipfile.ZipFile(partial := Path(scratch, "zip"), "w", zipfile.ZIP_DEFLATED) as packed:
            packed.writestr(ABOUT, json.dumps(about | {"files": hashes}, indent=2))
            for path in files:
                packed.write(path, path.relative_to(copy))
        partial.replace(out)
    return about


def _about(record: Record, scrubber: Scrubber, text: bool) -> dict[str, Any]:
    manifest = record.manifest
    details = manifest.setup.details if manifest.setup else {}
    versions = {key: details.get(key) for key in ("python", "rig_commit", "packages")}
    conditions = manifest.setup.conditions if manifest.setup else {}
    about = {
        "study": manifest.name,
        "text": text,
        "versions": versions | {"engine": conditions.get("engine")},
        "bundled_with": describe_host()["packages"],
        "inputs": {key: manifest.fingerprinted.get(key) for key in ("tasks", "chat_template")}
        | {key: conditions.get(key) for key in ("model_revision", "tokenizer")}
        | {"recordings": {task.id: task.content for task in manifest.tasks if task.content}},
    }
    return dict(scrubber.value(about)) | {"removed": dict(+scrubber.found)}


def _paths(record: Record) -> dict[str, str]:
    """Each path that the study names, and what stands for it in a bundle."""
    named = [
        link.partition(".py:")[0] + ".py"
        for arm in record.manifest.arms
        for link in links(arm.policy)
        if ".py:" in link
    ]
    for key in PATH_KEYS:
        section, _, last = key.rpartition(".")
        named.append(record.manifest.study.get(section or "", record.manifest.study).get(last))
    paths = (Path(path) for path in named if isinstance(path, str) and path.startswith("/"))
    return {
        str(path): f"{OWN_FILES}/{path.resolve().relative_to(BUNDLED)}"
        if any(path.resolve().is_relative_to(BUNDLED / own) for own in ("configs", "tasks"))
        else path.name
        for path in paths
    }


def _hosts(record: Record) -> set[str]:
    study = record.manifest.study
    places = [study["engine"].get("url"), f"//{study['tasks'].get('registry') or ''}"]
    hosts = [urlsplit(place).hostname for place in places if place]
    return set(filter(None, hosts + [start.details.get("host") for start in record.starts]))


def _files(
    folder: Path, record: Record, scrubber: Scrubber, text: bool
) -> Iterator[tuple[str, str]]:
    """Each file's name and content, which may come in several parts. Nothing unknown is packed."""

    def line(kind: type[schema.Line], data: dict[str, Any]) -> tuple[str, str]:
        data.get("details", {}).pop("host", None)
        return kind.file, json.dumps(scrubber.value(data)) + "\n"

    manifest = record.manifest.model_dump(mode="json")
    if manifest["format"] == schema.PROXY_FORMAT:
        manifest["tasks"] = []
    else:
        yield from _attempts(folder, record, scrubber, text)
    (manifest["setup"] or {}).get("details", {}).pop("host", None)
    study = manifest["study"]
    study["engine"]["url"] = study["engine"]["url"] and f"http://{HOST}"
    study["tasks"]["registry"] = None
    yield schema.MANIFEST, json.dumps(scrubber.value(manifest), indent=2)
    for kind in LINES:
        for each in read_lines(folder, kind):
            yield line(
                kind, each.model_dump(mode="json") | ({} if text else WITHOUT_TEXT.get(kind, {}))
            )
    for name in ("policies", "inputs", *WITH_TEXT * text):
        for path in (
            p for p in sorted((folder / name).rglob("*")) if p.is_file() and not p.is_symlink()
        ):
            content = path.read_bytes().decode(errors="replace")
            yield scrubber.text(str(path.relative_to(folder))), scrubber.text(content)


def _attempts(
    folder: Path, record: Record, scrubber: Scrubber, text: bool
) -> Iterator[tuple[str, str]]:
    """Their lines, and their trajectories under names that hold no arm's path."""
    trajectories, packer, names = Trajectories(folder), Packer(), {}
    for attempt in sorted(record.attempts, key=lambda a: a.task) if text else ():
        if attempt.trajectory:
            document = scrubber.value(trajectories.of(attempt))
            if attempt.trajectory == schema.PackedViews.file:
                packed = packer.pack(
                    attempt.model_copy(update={"task": scrubber.text(attempt.task)}), document
                )
                name, content = attempt.trajectory, packed.model_dump_json() + "\n"
            else:
                name, content = f"trajectories/{attempt.attempt_id}.traj.json", json.dumps(document)
            names[attempt.attempt_id] = name
            yield name, content
    yield schema.Attempt.file, ""
    for attempt in record.attempts:
        data = attempt.model_dump(mode="json") | {"trajectory": names.get(attempt.attempt_id)}
        if not text:
            data["lost_facts"] = [fact | {"fact": ""} for fact in attempt.lost_facts]
        yield schema.Attempt.file, json.dumps(scrubber.value(data)) + "\n"
