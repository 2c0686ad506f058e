"""The sandbox: the system's programs read-only, one workspace, and no network or home."""

import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from rig.core.errors import BadInput
from rig.core.files import BUNDLED
from rig.core.process import run_command

PYTHON = Path(sys.executable).resolve()
SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64")
SYSTEM_CONFIG = ("alternatives", "ld.so.cache", "passwd", "group", "hosts", "localtime")
ADVICE = (
    "Install bubblewrap (apt install bubblewrap, or dnf install bubblewrap). "
    "To run a model's commands on this host, unconfined, set agent.sandbox=none."
)


def sandbox_command(python: Path = PYTHON, hidden: Sequence[Path] = ()) -> list[str]:
    """bwrap with everything but the workspace. `hidden` folders never come into view."""
    # Of Python, only the program and its libraries: its prefix may be inside the user's home.
    real = python.resolve()
    needed = [real, real.parents[1] / "lib", real.parents[1] / "lib64"]
    if python != real:
        needed.append(python.parents[1])  # the task's own environment
    shown = [*map(Path, SYSTEM), *(Path("/etc", name) for name in SYSTEM_CONFIG)]
    shown += [p for p in needed if not any(p.is_relative_to(folder) for folder in SYSTEM)]
    argv = [shutil.which("bwrap") or "bwrap", "--unshare-all", "--die-with-parent"]
    argv += ["--cap-drop", "ALL", "--hostname", "sandbox", "--proc", "/proc", "--dev", "/dev"]
    for path in shown:
        argv += ["--ro-bind-try", str(path), str(path)]
    for path in (BUNDLED / "tasks", *hidden, Path.home()):
        if path.is_dir() and any(path.resolve().is_relative_to(folder) for folder in shown):
            argv += ["--tmpfs", str(path.resolve()), "--remount-ro", str(path.resolve())]
    return argv


def check_sandbox() -> str:
    if not shutil.which("bwrap"):
        raise BadInput(f"a live model's commands need a sandbox, and there is no bwrap. {ADVICE}")
    trial = run_command([*sandbox_command(), str(PYTHON), "-c", "import ssl"], 30, env={})
    if trial.exit_status:
        raise BadInput(
            f"bubblewrap is installed, but cannot make a sandbox: {trial.output.strip()}\n"
            "It needs unprivileged user namespaces. Ubuntu 24.04 grants them through the AppArmor "
            "profile bwrap-userns-restrict (package apparmor-profiles); a container must be "
            "started with them allowed. agent.sandbox=none does without, and without protection."
        )
    return "bubblewrap works"
