"""Finds what can be read at or under a path: files, folders of one format, and runs' attempts.

A *gap* is something that was skipped, and is counted for the user's notes. An *attempt* is one task
that a run of the rig played under one *arm*, which is a policy, and one *load*, such as a number of
agents at once.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from rig.core.errors import BadInput
from rig.logs.files import read_traces
from rig.logs.formats import Stored, all_formats
from rig.logs.harbor_jobs import is_harbors_own
from rig.logs.trace import Trace
from rig.record.reader import read_attempts, read_manifest
from rig.record.schema import MANIFEST, Attempt
from rig.record.trajectories import Trajectories

SUFFIXES = (".json", ".jsonl", ".ndjson", ".traj", ".parquet")
# Claude Code keeps these files beside its logs.
SIDE_FILES = re.compile(
    r"(/subagents/.*(\.meta\.json|journal\.jsonl)|/sessions-index\.json|/tool-results/[^/]*)$"
)


class Source(NamedTuple):
    """A file, a folder or an attempt of a run, from which traces are read."""

    file: Path
    name: str
    """The name for a trace that has no id. It does not depend on where the folder is."""
    read: Callable[[], Iterable[Trace]] | None = None
    """The function that reads it, if it is not a plain file."""
    attempt_id: str | None = None
    named: bool = False
    """Whether the user gave this very file, and not its folder."""


def find_sources(path: Path, gaps: Counter[str], named: bool = True) -> Iterator[Source]:
    """Yields all that can be read at or under a path.

    A path that the user has `named` is read whatever its suffix, and followed if it is a link.
    """
    if not path.exists():
        raise BadInput(f"there is no file or folder {path}.")
    stored_format = _stored_format_of(path)
    if stored_format:
        yield Source(path, path.resolve().name, partial(stored_format.read, path))
    elif (path / MANIFEST).is_file() and (path / Attempt.file).is_file():
        yield from _attempts_of_run(path, gaps)
    elif path.is_dir() and (named or not path.is_symlink()):
        for child in sorted(path.iterdir()):
            if not child.name.startswith(".") and child.exists():
                yield from find_sources(child, gaps, named=False)
    elif not named and (SIDE_FILES.search(path.absolute().as_posix()) or is_harbors_own(path)):
        return
    elif named or path.suffix.lower() in SUFFIXES:
        yield Source(path, path.name, named=named)
    else:
        gaps[f"files not ending in {', '.join(SUFFIXES)}, left out"] += 1


def _stored_format_of(path: Path) -> Stored | None:
    """Returns the format that claims a whole folder or a file that is not JSON, if one does."""
    for log_format in all_formats():
        if isinstance(log_format, Stored) and log_format.claims(path):
            return log_format
    return None


def _attempts_of_run(folder: Path, gaps: Counter[str]) -> Iterator[Source]:
    """Yields the valid attempts in a run's folder that are of its first arm and its first load.

    The other arms and loads repeat the same tasks, which would otherwise be read several times.
    """
    manifest = read_manifest(folder)
    trajectories = Trajectories(folder)

    def read(attempt: Attempt) -> list[Trace]:
        """Reads an attempt's stored trajectory as traces, and adds what it skips to `gaps`. The
        loader calls it later, where a bad trajectory does not stop the others."""
        document = trajectories.of(attempt)
        return read_traces(folder / str(attempt.trajectory), [(None, document)], gaps)

    for attempt in read_attempts(folder):
        if not attempt.valid or not attempt.trajectory:
            continue
        if (attempt.arm, attempt.load) == (manifest.arms[0].name, manifest.loads[0]):
            file = folder / str(attempt.trajectory)
            yield Source(file, attempt.task, partial(read, attempt), attempt.attempt_id)
        else:
            gaps["attempts of a run's other arms than its first, left out"] += 1
