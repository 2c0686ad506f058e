"""Finds recordings in files and folders, and recognises each one's format by its content."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from rig.core.errors import BadInput
from rig.core.files import read_json_lines, read_text
from rig.core.terminal import plain
from rig.record.reader import read_attempts, read_manifest
from rig.record.schema import MANIFEST
from rig.record.trajectories import Trajectories
from rig.workloads.traces.formats import Document, LineReader, Lines, all_formats
from rig.workloads.traces.formats.messages import read_messages
from rig.workloads.traces.trace import Trace

MAX_BYTES = 500_000_000
SUFFIXES = (".json", ".jsonl", ".ndjson", ".traj")
SWE_BENCH_ID = re.compile(r"(?:^|/)([\w.-]+__[\w.-]+)-\d+")


@dataclass
class Recordings:
    traces: list[Trace] = field(default_factory=list)
    gaps: Counter[str] = field(default_factory=Counter)
    problems: list[str] = field(default_factory=list)
    """Each names a file that could not be read in full, and the cause."""


class _Entry(NamedTuple):
    file: Path
    name: str
    """For its trace. It does not depend on where the folder is."""
    attempt_id: str | None = None
    stored: Callable[[], Any] | None = None
    """Gives the trajectory of a run's attempt, which may share its file with others."""


def load_recordings(paths: Sequence[str | Path], max_calls: int) -> Recordings:
    found = Recordings()
    queue = [entry for path in paths for entry in _files(Path(path).expanduser(), found)]
    seen, names = set(), Counter[str]()
    for entry in queue:
        if (identity := (entry.file.resolve(), entry.attempt_id)) in seen:
            continue
        seen.add(identity)
        try:
            traces = _read(entry, found, queue)
        except BadInput as error:
            found.problems.append(plain(str(error)))
            continue
        for trace in traces:
            found.gaps += trace.gaps
            if not trace.turns and not trace.requests:
                found.gaps["trajectories without a model call, left out"] += 1
                continue
            trace.keep_first(max_calls)
            label = plain(trace.id or entry.name)
            names[label] += 1
            trace.id = label if names[label] == 1 else f"{label} ({names[label]})"
            trace.repo = match[1] if (match := SWE_BENCH_ID.search(label)) else label
            found.traces.append(trace)
    if not found.traces:
        reasons = found.problems or [f"{count} {what}" for what, count in found.gaps.items()]
        where = ", ".join(map(str, paths[:3])) + ", ..." * (len(paths) > 3)
        reasons = reasons or [f"No file there ends in {', '.join(SUFFIXES)}."]
        raise BadInput("\n  ".join([f"found no recorded model call in {where}.", *reasons[:10]]))
    return found


def _files(path: Path, found: Recordings) -> Iterator[_Entry]:
    if not path.exists():
        raise BadInput(f"there is no file or folder {path}.")
    if not path.is_dir():
        yield _Entry(path, path.name)
    elif (path / MANIFEST).is_file() and (path / "attempts.jsonl").is_file():
        manifest, trajectories = read_manifest(path), Trajectories(path)
        for attempt in (a for a in read_attempts(path) if a.valid and a.trajectory):
            if (attempt.arm, attempt.load) == (manifest.arms[0].name, manifest.loads[0]):
                stored = partial(trajectories.of, attempt)
                yield _Entry(
                    path / str(attempt.trajectory), attempt.task, attempt.attempt_id, stored
                )
            else:
                found.gaps["attempts of a run's other arms than its first, left out"] += 1
    else:
        for child in sorted(path.iterdir()):
            if child.name.startswith("."):
                continue
            if (child.is_dir() and not child.is_symlink()) or child.suffix.lower() in SUFFIXES:
                yield from _files(child, found)
            else:
                found.gaps[f"files not ending in {', '.join(SUFFIXES)}, left out"] += 1


def _read(entry: _Entry, found: Recordings, queue: list[_Entry]) -> list[Trace]:
    file = entry.file
    lines = [(None, entry.stored())] if entry.stored else _values(file, found.problems)
    with _shaped(file, lines[0][0]):
        if len(lines) == 1 and isinstance(items := lines[0][1], list) and _line_reader(items):
            lines = [(None, item) for item in items]  # a log's lines, saved as one array
        reader = _line_reader([value for _, value in lines])
    traces = []
    for number, value in lines:
        with _shaped(file, number):
            if reader:
                reader.feed(value)
            elif isinstance(value, dict) and value.get("valid") is False:
                found.gaps["invalid attempts, left out"] += 1
            else:
                traces += _read_document(value)
                if isinstance(value, dict) and (ref := value.get("continued_trajectory_ref")):
                    queue.append(_Entry(file.with_name(Path(ref).name), Path(ref).name))
    with _shaped(file, None):
        return list(reader.traces()) if reader else traces


def _values(file: Path, problems: list[str]) -> list[tuple[int | None, Any]]:
    """A file's one JSON value, or those of its lines with their numbers."""
    text = read_text(file, MAX_BYTES)
    try:
        return [(None, json.loads(text))]
    except RecursionError:
        raise BadInput(f"{file} is nested too deeply.") from None
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            cause = f"line {error.lineno} is not JSON, or is cut off: {error.msg}"
            raise BadInput(f"{file}, {cause}." if text.strip() else f"{file} is empty.") from None
    lines: list[tuple[int | None, Any]] = []
    try:
        lines.extend(read_json_lines(file, text))
    except BadInput as error:
        if len(lines) < sum(1 for line in text.split("\n") if line.strip()) - 1 or not lines:
            raise
        problems.append(plain(f"{error} The lines before it were read."))
    return lines


def _line_reader(values: list[Any]) -> LineReader | None:
    return next(
        (f.reader() for f in all_formats() if isinstance(f, Lines) and f.claims(values)), None
    )


def _read_document(data: Any) -> list[Trace]:
    if isinstance(data, list) and data:
        if isinstance(data[0], dict) and "role" in data[0]:
            return [read_messages(data)]
        return [trace for item in data for trace in _read_document(item)]
    for each in all_formats() if isinstance(data, dict) else ():
        if isinstance(each, Document) and each.claims(data):
            return [each.read(data)]
    raise ValueError("it is in none of the known formats")


@contextmanager
def _shaped(file: Path, line: int | None) -> Iterator[None]:
    """The readers take a format's shape for granted. This names the place where it was not so."""
    try:
        yield
    except (KeyError, TypeError, AttributeError, IndexError, ValueError, OverflowError) as error:
        cause = f"the key {error} is missing" if isinstance(error, KeyError) else error
        raise BadInput(f"{file}{f', line {line}' if line else ''}: {cause}.") from None
