"""Where a run's record goes: to a folder, or for a prediction without --out, to memory."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

from rig.record.reader import L, Record
from rig.record.schema import Attempt, Block, Call, Line, Manifest, Start
from rig.record.views import Exchange


class Store(Protocol):
    folder: Path

    def append(self, line: Line) -> None: ...

    def commit(self, *lines: Line) -> None:
        """Append lines that vouch for earlier ones."""

    def read(self, kind: type[L]) -> Iterator[L]: ...

    def save(self, name: str, text: str) -> None: ...

    def save_trajectory(
        self, attempt: Attempt, document: Callable[[], dict[str, Any]], calls: Sequence[Exchange]
    ) -> str | None:
        """Keep what was said and seen in an attempt, and give its file's name."""

    def record_start(self, start: Start) -> None: ...


class MemoryStore:
    """Keeps the lines, and no files."""

    folder = Path()

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._lines: dict[type[Line], list[Any]] = defaultdict(list)

    def append(self, line: Line) -> None:
        self._lines[type(line)].append(line)

    def commit(self, *lines: Line) -> None:
        for line in lines:
            self.append(line)

    def record_start(self, start: Start) -> None:
        self.append(start)

    def read(self, kind: type[L]) -> Iterator[L]:
        return iter(self._lines[kind])

    def save(self, name: str, text: str) -> None:
        pass

    def save_trajectory(self, attempt: Attempt, document: object, calls: object) -> None:
        return None

    def record(self) -> Record:
        calls = defaultdict(list)
        for call in self._lines[Call]:
            calls[call.attempt_id].append(call)
        starts, blocks, attempts = (self._lines[kind] for kind in (Start, Block, Attempt))
        manifest = self._manifest.model_copy(update={"setup": starts[0]})
        return Record(manifest, starts, blocks, attempts, dict(calls), {}, [])
