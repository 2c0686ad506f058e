"""Takes from a live run or trial what recorded turns cannot show: extra calls, and quality."""

import re
from pathlib import Path
from typing import Any

from rig.core.files import read_text
from rig.core.ids import code_of
from rig.core.terminal import say
from rig.policies.spec import VERSIONS
from rig.record.bundles import folder_of
from rig.record.load import shards_in
from rig.record.migration import version_that_ran
from rig.record.reader import read_manifest
from rig.record.schema import ArmEntry, policy_file
from rig.report.api import load
from rig.settings.load import anchored_policy
from rig.settings.policy_text import links


def live_evidence(path: str) -> dict[str, Any]:
    """Return the settings for `--live`, without any policy whose code has changed since the run."""
    live = load(path)
    evidence = live.as_evidence
    folder = shards_in(folder_of(Path(path)))[0]
    arms = read_manifest(folder).arms
    changed = {arm.policy for arm in arms if _has_changed(arm, folder)}
    for policy in sorted(changed):
        say(f"Warning: {policy} has changed since {path} ran, so --live tells nothing of it.")
    # A study names a policy's file by its whole path, and a proxy as the user typed it.
    unchanged = {arm.policy: anchored_policy(arm.policy, Path.cwd()) for arm in arms}
    for policy in changed:
        del unchanged[policy]
    extra_calls = evidence["extra_calls"]
    measured = extra_calls.keys() & unchanged.keys()
    return {
        "extra_calls": {unchanged[each]: extra_calls[each] for each in measured},
        "did_worse": [unchanged[each] for each in evidence["did_worse"] if each in unchanged],
        "as_good": [unchanged[each] for each in evidence["as_good"] if each in unchanged],
        "as_good_on": live.summary["model"],
    }


def _has_changed(arm: ArmEntry, folder: Path) -> bool:
    """Tell whether a built-in policy has another version now, or a user's policy other code.

    It compares the text of the user's files with the run's copies, and runs nothing, since the run
    may be a stranger's.
    """
    for index, link in enumerate(links(arm.policy)):
        stem, names_a_file, _ = link.partition(".py:")
        if not names_a_file:
            name = re.sub(r"^mask-\d+", "mask", link.partition(":")[0])
            if version_that_ran(arm, name) != VERSIONS.get(name, 1):
                return True
            continue
        file = Path(f"{stem}.py").expanduser()
        stored = folder / policy_file(arm.sources or arm.fingerprint, index)
        modules = stored.with_suffix("")
        copies = {file: stored}
        for module in modules.rglob("*.py"):
            copies[file.parent / module.relative_to(modules)] = module
        if not all(_is_same_code(now, then) for now, then in copies.items()):
            return True
    return False


def _is_same_code(now: Path, then: Path) -> bool:
    if not (now.is_file() and then.is_file()):
        return False
    return code_of(read_text(now)) == code_of(read_text(then))
