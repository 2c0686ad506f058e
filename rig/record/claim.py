"""Keeps a folder to one study, so that no table mixes measurements that do not belong together."""

from typing import Any

from rig.errors import BadInput
from rig.record.reader import read_attempts, read_manifest
from rig.record.schema import MANIFEST, Manifest, Start
from rig.record.writer import Writer


def differences(old: dict[str, Any], new: dict[str, Any]) -> str:
    return "; ".join(
        f"{key} was {old.get(key, 'the default')} and is now {new.get(key, 'the default')}"
        for key in sorted(old.keys() | new.keys())
        if old.get(key) != new.get(key)
    )


def claim(writer: Writer, wanted: Manifest) -> None:
    """Start the folder's manifest, or check that `wanted` continues it and add its new arms."""
    folder = writer.folder
    attempted, measured = set(), set()
    for attempt in read_attempts(folder):
        attempted.add(attempt.arm)
        if attempt.valid:
            measured.add(attempt.arm)
    # A folder without attempts belongs to nobody yet: its engine may never have started.
    if attempted:
        stored = read_manifest(folder)
        if changes := differences(stored.fingerprinted, wanted.fingerprinted):
            raise BadInput(
                f"{folder} holds a different study: {changes}. "
                "Nothing in it was changed. Choose another folder with --out."
            )
        arms = {arm.name: arm for arm in stored.arms if arm.name in attempted}
        later = {arm.name: arm.added_later for arm in stored.arms}
        for arm in wanted.arms:
            if arm.name in measured and arms[arm.name].fingerprint != arm.fingerprint:
                raise BadInput(
                    f"{folder} holds attempts of '{arm.name}' from before its code or settings "
                    "changed. Give the arm another name, or choose another folder with --out."
                )
            added_later = later.get(arm.name, bool(measured))
            arms[arm.name] = arm.model_copy(update={"added_later": added_later})
        setup = stored.setup if measured else None
        wanted = wanted.model_copy(update={"arms": list(arms.values()), "setup": setup})
    writer.save(MANIFEST, wanted.model_dump_json(indent=2))


def record_start(writer: Writer, start: Start) -> None:
    """Store this invocation's set-up, unless it differs from the one measured on so far."""
    if not writer.keeps_files:
        return writer.commit(start)
    manifest = read_manifest(writer.folder)
    if manifest.setup is None:
        manifest.setup = start
        writer.save(MANIFEST, manifest.model_dump_json(indent=2))
    elif changes := differences(manifest.setup.conditions, start.conditions):
        raise BadInput(
            f"{writer.folder} was measured on a different set-up: {changes}. "
            "Choose another folder with --out."
        )
    writer.commit(start)
