"""Source trees and Python environments for tasks without an image, made once and cached."""

import fcntl
import shutil
import sys
import tarfile
from collections.abc import Callable
from pathlib import Path

from rig.core.errors import BadInput, RigError
from rig.core.files import cache_folder
from rig.core.ids import digest
from rig.core.process import run_command
from rig.workloads.tasks.bubblewrap import PYTHON
from rig.workloads.tasks.task import Task


def prepared_tree(task: Task) -> Path:
    if task.tree:
        return task.tree
    release = str(task.sdist)

    def unpack(folder: Path) -> None:
        only_source = ("--no-deps", "--no-binary", release.partition("==")[0])
        _run(PYTHON, "-m", "venv", folder / "pip")  # the rig's own environment may have no pip
        _run(folder / "pip/bin/pip", "download", *only_source, "--dest", folder, release)
        with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
            archive.extractall(folder / "unpacked", filter="data")
        next((folder / "unpacked").iterdir()).rename(folder / "tree")
        shutil.rmtree(folder / "pip")

    return _once("trees", release, unpack) / "tree"


def prepared_python(task: Task) -> Path:
    base = PYTHON
    if task.python not in (None, f"{sys.version_info.major}.{sys.version_info.minor}"):
        if not (program := shutil.which(f"python{task.python}")):
            raise BadInput(f"{task.instance_id} needs python{task.python}. Put it on the PATH.")
        base = Path(_run(program, "-c", "import sys; print(sys.executable)").strip()).resolve()
    if base == PYTHON and not task.pip_packages:
        return PYTHON

    def install(folder: Path) -> None:
        _run(base, "-m", "venv", folder)
        if task.pip_packages:
            _run(folder / "bin/pip", "install", *task.pip_packages)

    return _once("environments", [str(base), task.pip_packages], install) / "bin/python"


def _once(kind: str, key: object, make: Callable[[Path], None]) -> Path:
    """Make a cached folder, unless it is there. An interrupted one is made again."""
    folder = (cache_folder() / kind / digest(key)).resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_suffix(".lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # shards share the cache
        if not (folder / ".ready").exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            make(folder)
            (folder / ".ready").touch()
    return folder


def _run(*argv: str | Path) -> str:
    command = [str(part) for part in argv]
    result = run_command(command, 1800)
    if result.exit_status:
        raise RigError(f"'{' '.join(command)}' failed: {result.problem or result.output[-1500:]}")
    return result.output
