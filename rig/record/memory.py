"""A record that is never written, for a prediction without --out."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from rig.record.reader import Record
from rig.record.schema import Attempt, Block, Call, Line, Manifest, Start
from rig.record.writer import Writer


class MemoryWriter(Writer):
    keeps_files = False

    def __init__(self, manifest: Manifest) -> None:
        super().__init__(Path())
        self._manifest = manifest
        self._lines: dict[type[Line], list[Any]] = defaultdict(list)

    def append(self, line: Line) -> None:
        self._lines[type(line)].append(line)

    def commit(self, *lines: Line) -> None:
        for line in lines:
            self.append(line)

    def record(self) -> Record:
        calls = defaultdict(list)
        for call in self._lines[Call]:
            calls[call.attempt_id].append(call)
        starts, blocks, attempts = (self._lines[kind] for kind in (Start, Block, Attempt))
        manifest = self._manifest.model_copy(update={"setup": starts[0]})
        return Record(manifest, starts, blocks, attempts, dict(calls), {}, [])
