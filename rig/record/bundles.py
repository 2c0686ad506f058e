"""A bundle is a zip file of a run's folder. Opening one only unpacks it."""

import atexit
import shutil
import tempfile
import zipfile
import zlib
from pathlib import Path

from rig.core.errors import BadInput
from rig.record.schema import MANIFEST

ABOUT = "bundle.json"
MAX_BYTES, MAX_FILES = 8_000_000_000, 200_000


def folder_of(path: Path) -> Path:
    """A folder as it is, or a bundle unpacked into one that lasts as long as this process."""
    if not path.is_file():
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
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise BadInput(f"{path} is neither a run's folder nor a whole bundle: {error}.") from None
    return folder
