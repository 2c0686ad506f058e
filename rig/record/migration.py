"""Brings what an earlier release stored up to date, as it is read."""

import re
from contextlib import suppress
from pathlib import Path

from rig.core.errors import BadInput
from rig.core.files import read_text
from rig.core.ids import code_of, digest
from rig.record.schema import (
    CRASHED,
    UNCACHED,
    VERSION,
    ArmEntry,
    Attempt,
    Grade,
    Manifest,
    policy_file,
)
from rig.settings.policy_text import links

SECOND_VERSION = ("compact", "summary", "reset")
"""The built-in policies that ran their version 2 in folders of version 2. The rest ran 1."""


def migrate(manifest: Manifest, folder: Path) -> None:
    """Update, in place, a manifest that an earlier release wrote."""
    if manifest.version == 1 and manifest.kind.is_predicted:
        # Version 1 had no scheduler, so its agents took turns.
        manifest.study["protocol"]["take_turns"] = True
    if manifest.version == 2:
        for arm in manifest.arms:
            # An arm whose fingerprint cannot be worked out can still be reported.
            with suppress(BadInput, KeyError):
                fingerprint = _fingerprint(arm, manifest, folder)
                arm.sources = arm.fingerprint
                arm.fingerprint = fingerprint
        manifest.version = VERSION


def version_that_ran(arm: ArmEntry, name: str) -> int:
    """Return the version of one of an arm's built-in policies.

    An earlier release did not store it. There it is the least that the policy can have had.
    """
    return arm.versions.get(name, 2 if name in SECOND_VERSION else 1)


def count_crashes(
    attempts: list[Attempt], grades: dict[tuple[str, str], Grade], manifest: Manifest
) -> None:
    """Turn the policy crashes that earlier releases stored as invalid into failed attempts, in
    place.

    A crash in a live attempt is its arm's failure, unless a later run made the attempt again. A
    crash before the arm's first valid attempt stays invalid, since the policy may have been changed
    after it.
    """
    if not manifest.kind.has_live_model:
        return
    is_scored = manifest.study.get("tasks", {}).get("kind") == "localization"
    valid_keys = {attempt.key for attempt in attempts if attempt.valid}
    working_arms = set()
    for attempt in attempts:
        if attempt.valid:
            working_arms.add(attempt.arm)
            continue
        is_earlier_crash = attempt.status == CRASHED and not attempt.failure
        if not is_earlier_crash or attempt.arm not in working_arms or attempt.key in valid_keys:
            continue
        valid_keys.add(attempt.key)
        attempt.valid = True
        attempt.failure = attempt.invalid_reason
        attempt.invalid_reason = None
        grades[attempt.task, ""] = Grade(
            task=attempt.task,
            patch="",
            resolved=None if is_scored else False,
            score=0 if is_scored else None,
            reason="the policy crashed",
            seconds=0,
        )


def _fingerprint(arm: ArmEntry, manifest: Manifest, folder: Path) -> str:
    """Return the fingerprint that this release gives an arm from a folder of version 2.

    Version 2 knew a built-in policy by a hash of its code, and not by its number.
    """
    chain = links(arm.policy)
    settings = list(arm.settings.values()) if len(chain) > 1 else [arm.settings]
    link_digests = []
    for link, text in enumerate(chain):
        without_file = text.split(".py:")[-1]
        name = re.sub(r"^mask-\d+", "mask", without_file.partition(":")[0])
        version: int | str = 2 if name in SECOND_VERSION else 1
        if ".py:" in text:
            version = code_of(read_text(folder / policy_file(arm.fingerprint, link)))
        link_digests.append(digest([name, settings[link], version]))
    policy_digest = digest(link_digests)
    if manifest.proxied:
        return policy_digest
    preload_by_arm = {entry["name"]: entry["preload"] for entry in manifest.study["arms"]}
    allows_preload = preload_by_arm[arm.name] is not False
    preloads = bool(manifest.study["preload"]["encoder"]) and allows_preload
    fingerprint = digest([policy_digest, preloads])
    return fingerprint + UNCACHED if arm.uncached else fingerprint
