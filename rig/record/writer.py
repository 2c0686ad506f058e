"""Appends to a run folder, so that a crash at any moment loses no committed line."""

import fcntl
import json
import mmap
import os
import re
import threading
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Self

from rig.errors import BadInput
from rig.files import digest, write_whole
from rig.record.schema import MANIFEST, Line

LOCK = ".lock"


def safe_name(name: str) -> str:
    """A file name for any text, and a different one for each."""
    plain = re.sub(r"[^a-z0-9_-]+", "_", name.lower())[:60].lstrip("-")
    return plain if plain == name else f"{plain}.{digest(name)[:8]}"


def patch_file(patch_digest: str) -> str:
    return f"patches/{patch_digest}.patch"


class Writer:
    """Holds a folder for one process, until the `with` block or the process ends."""

    keeps_files = True

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._files: dict[str, IO[bytes]] = {}
        self._open = ExitStack()
        self._turn = threading.Lock()

    def __enter__(self) -> Self:
        folder = self.folder
        if folder.exists() and not folder.is_dir():
            raise BadInput(f"{folder} is a file, not a folder. Choose another --out.")
        folder.mkdir(parents=True, exist_ok=True)
        names = {path.name for path in folder.iterdir()}
        if names and not names & {MANIFEST, LOCK}:
            raise BadInput(f"{folder} holds files that are not a run's. Choose another --out.")
        lock = self._open.enter_context((folder / LOCK).open("a"))
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._open.close()
            raise BadInput(f"another rig is at work in {folder}.") from None
        return self

    def __exit__(self, *_: object) -> None:
        self._open.close()

    def append(self, line: Line) -> None:
        data = line.model_dump_json().encode() + b"\n"
        with self._turn:
            if line.file not in self._files:
                path = self.folder / line.file
                _mend_last_line(path)
                self._files[line.file] = self._open.enter_context(path.open("ab", buffering=0))
            try:
                while data:
                    data = data[self._files[line.file].write(data) :]
            except OSError:
                del self._files[line.file]  # the next line must not be glued to half of this one
                raise

    def commit(self, *lines: Line) -> None:
        """Append lines that vouch for earlier ones, which therefore reach the disk first."""
        for file in list(self._files.values()):
            os.fsync(file.fileno())
        for line in lines:
            self.append(line)
        for name in {line.file for line in lines}:
            os.fsync(self._files[name].fileno())

    def save(self, name: str, text: str) -> None:
        write_whole(self.folder / name, text)


def _mend_last_line(path: Path) -> None:
    """End a whole last line that lacks its newline; remove one that a crash cut off."""
    if not path.exists() or not path.stat().st_size:
        return
    with path.open("r+b") as file:
        with mmap.mmap(file.fileno(), 0) as data:
            start = data.rfind(b"\n") + 1
            last = data[start:]
        try:
            json.loads(last)
        except ValueError:
            file.truncate(start)
        else:
            file.seek(0, os.SEEK_END)
            file.write(b"\n")
