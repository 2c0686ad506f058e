"""A bundle is a zip file of a run's folder. Opening one unpacks it, and checks its hashes."""

import atexit
import hashlib
import json
import shutil
import tempfile
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path

from rig.core.errors import WRONG_SHAPE, BadInput
from rig.record.schema import MANIFEST, Line

ABOUT = "bundle.json"
RECORD = [MANIFEST, *(kind.file for kind in Line.__subclasses__())]
MAX_BYTES, MAX_FILES = 8_000_000_000, 200_000
NO_ZIP = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError)


def folder_of(path: Path) -> Path:
    """A folder as it is, or a bundle unpacked into one that lasts as long as this process."""
    if not path.is_file():
        if (path / ABOUT).is_file():  # its reader may have put files of their own beside ours
            _check(path, path, [])
        return path
    try:
        with zipfile.ZipFile(path) as bundle:
            entries = bundle.infolist()
            if not {MANIFEST, ABOUT} <= set(bundle.namelist()):
                raise BadInput(f"{path} is not from rig bundle: it lacks {MANIFEST} or {ABOUT}.")
            if len(entries) > MAX_FILES or sum(entry.file_size for entry in entries) > MAX_BYTES:
                raise BadInput(f"{path} unpacks to more than 8 GB or {MAX_FILES:,} files.")
            folder = Path(tempfile.mkdtemp(prefix="rig-bundle-"))
            atexit.register(shutil.rmtree, folder, ignore_errors=True)
            bundle.extractall(folder)  # it makes no links, and keeps every name inside the folder
    except NO_ZIP as error:
        raise BadInput(f"{path} is neither a run's folder nor a whole bundle: {error}.") from None
    _check(folder, path, [entry.filename for entry in entries if not entry.is_dir()])
    return folder


def hash_of(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def _check(folder: Path, origin: Path, present: list[str]) -> None:
    try:
        hashes = dict(json.loads((folder / ABOUT).read_bytes())["files"])
    except WRONG_SHAPE:
        raise BadInput(f"{origin}: its {ABOUT} is damaged, and lists no hashes.") from None
    inside = {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}
    for name in sorted({*hashes, *present, *inside.intersection(RECORD)} - {ABOUT}):
        if name not in inside or hashes.get(name) != hash_of(folder / name):
            what = (
                "was added"
                if name not in hashes
                else "has changed"
                if name in inside
                else "is missing"
            )
            raise BadInput(f"{origin} is not as it was bundled: {name} {what}, by its {ABOUT}.")


def start_in(file: Path) -> str | None:
    """The id of the first start of the run that a bundle holds. None for any other file."""
    with suppress(OSError, *NO_ZIP, *WRONG_SHAPE), zipfile.ZipFile(file) as bundle:
        bundle.getinfo(ABOUT)
        return str(json.loads(bundle.read(MANIFEST))["setup"]["start"])
    return None
