"""Source trees and Python environments for tasks without an image, made once and cached."""

import fcntl
import shutil
import sys
import tarfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from rig.core.errors import BadInput, RigError
from rig.core.files import cache_folder
from rig.core.ids import digest
from rig.core.process import run_command
from rig.core.terminal import say
from rig.study.tasks.bubblewrap import PYTHON
from rig.study.tasks.task import Task

READY = ".ready"
# A repository that is gone must fail, and not wait for a password. Large files are no source.
GIT = ("env", "GIT_TERMINAL_PROMPT=0", "GIT_LFS_SKIP_SMUDGE=1", "git", "-c", "core.autocrlf=false")


def is_prepared(task: Task) -> bool:
    """Whether its tree is here, so that `prepared_tree` would download nothing."""
    return bool(task.tree) or (_folder("trees", task.sdist or task.base_commit) / READY).exists()


def prepared_tree(task: Task) -> Path:
    if task.tree:
        return task.tree
    if not task.sdist:
        return _once("trees", task.base_commit, partial(_check_out, task)) / "tree"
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


def _check_out(task: Task, folder: Path) -> None:
    """One commit's files. The history is not kept, since it could give the fix away."""
    url, tree = f"{task.git_host}/{task.repo}", folder / "tree"
    say(f"Fetching {url} for {task.instance_id}.")
    if not shutil.which("git"):
        raise BadInput("tasks need git. Install it.")
    _run(*GIT, "init", "-q", tree)
    try:
        _run(*GIT, "-C", tree, "fetch", "-q", "--depth=1", "--", url, str(task.base_commit))
    except RigError as error:
        raise RigError(
            f"cannot fetch {task.instance_id}: {str(error).strip()}\nRun the command again to go "
            "on from here. If the repository or the commit is gone, list the task in tasks.skip."
        ) from None
    _run(*GIT, "-C", tree, "checkout", "-q", "FETCH_HEAD")
    shutil.rmtree(tree / ".git")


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


def _folder(kind: str, key: object) -> Path:
    return (cache_folder() / kind / digest(key)).resolve()


def _once(kind: str, key: object, make: Callable[[Path], None]) -> Path:
    """Make a cached folder, unless it is there. An interrupted one is made again."""
    folder = _folder(kind, key)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_suffix(".lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # shards share the cache
        if not (folder / READY).exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            make(folder)
            (folder / READY).touch()
    return folder


def _run(*argv: str | Path) -> str:
    command = [str(part) for part in argv]
    result = run_command(command, 1800)
    if result.exit_status:
        raise RigError(f"'{' '.join(command)}' failed: {result.problem or result.output[-1500:]}")
    return result.output
