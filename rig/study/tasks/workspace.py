"""A fresh copy of a task's repository, and a shell in it."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

from rig.core.errors import Disturbed
from rig.core.ids import new_id
from rig.core.process import Limits, Result, run_command
from rig.study.tasks.bubblewrap import PYTHON, sandbox_command
from rig.study.tasks.prepared import prepared_python, prepared_tree
from rig.study.tasks.task import LEFT_OUT, Task

TESTBED = "/testbed"  # where mini-swe-agent's prompt says the code is
# The same output from run to run, and nothing of the user's environment.
ENVIRONMENT = {
    "LC_ALL": "C",
    "TZ": "UTC",
    "PAGER": "cat",
    "PYTHONUTF8": "1",
    "PYTHONHASHSEED": "0",
    "PYTHONDONTWRITEBYTECODE": "1",
    "GIT_CONFIG_NOSYSTEM": "1",
    **{
        f"GIT_{who}_{what}": value
        for who in ("AUTHOR", "COMMITTER")
        for what, value in [
            ("NAME", "rig"),
            ("EMAIL", "rig@localhost"),
            ("DATE", "2020-01-01T00:00:00Z"),
        ]
    },
}
FIRST_COMMIT = "git init -q -b main && git add -Af && git -c gc.auto=0 commit -qm 'Initial commit'"
# No core dumps, and no file above 2 GiB: a runaway command must not fill the record's disk.
LIMITED_SHELL = 'ulimit -c 0; ulimit -f 2097152 2>/dev/null; exec bash -c "$1"'
WRITABLE = ("testbed", "tmp", "shm")
NO_ROOM = re.compile("No space left on device|Disk quota exceeded")


class Workspace(Protocol):
    root: str
    """The repository's path, as commands see it."""

    def run(self, command: str, timeout_s: float) -> Result: ...

    def put(self, name: str, text: str) -> str:
        """Write a file outside the repository, and give its path as commands see it."""

    def files(self) -> Path:
        """A folder on this machine with the repository's files."""

    def save(self) -> str:
        """Keep a copy of the repository and of /tmp, where no command can reach it, and name it."""

    def restore(self, name: str) -> None:
        """Also that of another workspace of the same task."""

    def drop_saved(self) -> None: ...

    def changed_beyond_copies(self) -> bool:
        """Whether commands have changed a file that `save` leaves out."""


def copy_folders(folders: list[Path], into: Path) -> None:
    """With links as links, whatever a model's commands have made."""
    into.mkdir(parents=True, exist_ok=True)
    copied = run_command(["cp", "-a", *map(str, folders), str(into)], 600, {"PATH": os.defpath})
    if copied.exit_status:
        raise Disturbed(f"cannot copy the workspace (see TMPDIR): {copied.output:.300}")


def remove_folders(folders: list[Path]) -> None:
    script = 'chmod -R u+rwX "$@"; rm -rf "$@"'
    run_command(["sh", "-c", script, "sh", *map(str, folders)], 600, {"PATH": os.defpath})


class LocalWorkspace:
    """A folder on this machine, whose commands run under bubblewrap or directly."""

    def __init__(self, task: Task, folder: Path, sandboxed: bool, limits: Limits) -> None:
        self._folder, self._limits = folder, limits
        tree, python = prepared_tree(task), prepared_python(task)
        shutil.copytree(
            tree, folder / "testbed", symlinks=True, ignore=shutil.ignore_patterns(*LEFT_OUT)
        )
        for name in ("tmp", "rig", "shm"):
            (folder / name).mkdir()
        for name in ("python", "python3"):
            (folder / "rig" / name).symlink_to(python)
        self._base = "" if sandboxed else str(folder)
        self.root = self._base + TESTBED
        path = "/usr/local/bin:/usr/bin:/bin" if sandboxed else os.environ.get("PATH", os.defpath)
        own = f"{self._base}/rig" if python == PYTHON else python.parent
        self._env = ENVIRONMENT | {
            "PATH": f"{own}:{path}",
            "PYTHONPATH": self.root + ("/src" if (tree / "src").is_dir() else ""),
            "HOME": f"{self._base}/tmp",
            "TMPDIR": f"{self._base}/tmp",
        }
        self._prefix = []
        if sandboxed:
            bwrap, *system = sandbox_command(python, hidden=[tree.parent])
            self._prefix = [
                # /tmp first, or it would cover a Python that lives under the host's /tmp.
                *(bwrap, "--bind", f"{folder}/tmp", "/tmp", *system),
                *("--bind", f"{folder}/testbed", TESTBED, "--chdir", TESTBED),
                *("--ro-bind", f"{folder}/rig", "/rig"),
                # Nothing that a command can write to is a RAM disk.
                *(
                    "--bind",
                    f"{folder}/shm",
                    "/dev/shm",
                    "--remount-ro",
                    "/dev",
                    "--remount-ro",
                    "/",
                ),
            ]

    def run(self, command: str, timeout_s: float) -> Result:
        argv = [*self._prefix, "bash", "-c", LIMITED_SHELL, "bash", command]
        cwd = self._folder if self._prefix else self._folder / "testbed"
        result = run_command(argv, timeout_s, self._env, cwd, self._limits)
        if NO_ROOM.search(result.output) or not shutil.disk_usage(self._folder).free:
            self._check_room()
        return result

    def _check_room(self) -> None:
        """What a full disk does to a command is not the model's doing."""
        try:
            with tempfile.TemporaryFile(dir=self._folder, buffering=0) as probe:
                probe.write(bytes(2**20))
                probe.write(b"0")
        except OSError as error:
            raise Disturbed(
                f"the workspace's disk is full (see TMPDIR): {error.strerror}"
            ) from None

    def put(self, name: str, text: str) -> str:
        (self._folder / "rig" / name).write_bytes(text.encode(errors="replace"))
        return f"{self._base}/rig/{name}"

    def files(self) -> Path:
        return self._folder / "testbed"

    def save(self) -> str:
        into = self._folder / "saved" / new_id()
        copy_folders([self._folder / each for each in WRITABLE], into)
        return str(into)

    def restore(self, name: str) -> None:
        remove_folders([self._folder / each for each in WRITABLE])
        copy_folders([Path(name, each) for each in WRITABLE], self._folder)

    def changed_beyond_copies(self) -> bool:
        return False  # all else is read-only, or is the host's and so common to all

    def drop_saved(self) -> None:
        remove_folders([self._folder / "saved"])


@contextmanager
def local_workspace(
    task: Task, folder: Path, sandboxed: bool, limits: Limits
) -> Iterator[Workspace]:
    try:
        workspace = LocalWorkspace(task, folder, sandboxed, limits)
    except OSError as error:
        raise Disturbed(f"cannot copy {task.instance_id} (see TMPDIR): {error!s:.300}") from None
    # A read-only installation gives read-only copies.
    made = workspace.run(f"chmod -R u+w . && {FIRST_COMMIT}", 600)
    if made.exit_status:
        raise Disturbed(f"cannot set up {task.instance_id}: {made.output or made.problem}")
    yield workspace
