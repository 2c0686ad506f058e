"""A fresh copy of a task's repository, and a shell in it."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

from rig.errors import RigError
from rig.process import Result, run_command
from rig.tasks.bubblewrap import PYTHON, sandbox_command
from rig.tasks.task import LEFT_OUT, Task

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
FIRST_COMMIT = "git init -q -b main && git add -Af && git commit -qm 'Initial commit'"
# No core dumps, and no file above 1 GiB: a runaway command must not fill the record's disk.
LIMITED_SHELL = 'ulimit -c 0 -f 1048576 2>/dev/null; exec bash -c "$1"'


class Workspace(Protocol):
    root: str
    """The repository's path, as commands see it."""

    def run(self, command: str, timeout_s: float) -> Result: ...

    def put(self, name: str, text: str) -> str:
        """Write a file outside the repository, and give its path as commands see it."""


class LocalWorkspace:
    """A folder on this machine, whose commands run under bubblewrap or directly."""

    def __init__(self, task: Task, folder: Path, sandboxed: bool) -> None:
        self._folder = folder
        shutil.copytree(
            task.tree, folder / "testbed", symlinks=True, ignore=shutil.ignore_patterns(*LEFT_OUT)
        )
        for name in ("tmp", "rig"):
            (folder / name).mkdir()
        for name in ("python", "python3"):
            (folder / "rig" / name).symlink_to(PYTHON)
        self._base = "" if sandboxed else str(folder)
        self.root = self._base + TESTBED
        path = "/usr/local/bin:/usr/bin:/bin" if sandboxed else os.environ.get("PATH", os.defpath)
        self._env = ENVIRONMENT | {
            "PATH": f"{self._base}/rig:{path}",
            "HOME": f"{self._base}/tmp",
            "TMPDIR": f"{self._base}/tmp",
        }
        self._prefix = []
        if sandboxed:
            bwrap, *system = sandbox_command(hidden=[task.tree.parent])
            self._prefix = [
                # /tmp first, or it would cover a Python that lives under the host's /tmp.
                *(bwrap, "--bind", f"{folder}/tmp", "/tmp", *system),
                *("--bind", f"{folder}/testbed", TESTBED, "--chdir", TESTBED),
                *("--ro-bind", f"{folder}/rig", "/rig"),
            ]

    def run(self, command: str, timeout_s: float) -> Result:
        argv = [*self._prefix, "bash", "-c", LIMITED_SHELL, "bash", command]
        cwd = self._folder if self._prefix else self._folder / "testbed"
        return run_command(argv, timeout_s, self._env, cwd)

    def put(self, name: str, text: str) -> str:
        (self._folder / "rig" / name).write_bytes(text.encode(errors="replace"))
        return f"{self._base}/rig/{name}"


@contextmanager
def open_workspace(task: Task, sandboxed: bool) -> Iterator[Workspace]:
    with tempfile.TemporaryDirectory(prefix="rig-", ignore_cleanup_errors=True) as folder:
        workspace = LocalWorkspace(task, Path(folder).resolve(), sandboxed)
        # A read-only installation gives read-only copies.
        made = workspace.run(f"chmod -R u+w . && {FIRST_COMMIT}", 600)
        if made.exit_status:
            raise RigError(f"cannot set up {task.instance_id}: {made.output or made.problem}")
        yield workspace
