"""A workspace in a task's own image, started by mini-swe-agent's Docker environment."""

import logging
import re
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rig.core.errors import Disturbed
from rig.core.ids import new_id
from rig.core.process import Limits, Result
from rig.study.tasks.images import Images
from rig.study.tasks.workspace import LIMITED_SHELL, NO_ROOM, TESTBED, Workspace, remove_folders

LABEL, ONE = "prefix-rig", "prefix-rig-workspace"  # of all of a run's containers, and of one
# Those of mini-swe-agent's SWE-bench runs. BASH_ENV activates the image's Python environment.
ENVIRONMENT = ("PAGER=cat", "MANPAGER=cat", "LESS=-R", "PIP_PROGRESS_BAR=off", "TQDM_DISABLE=1")
ENGINE_GONE = ("Cannot connect to the Docker daemon", "failed to connect to the docker API")
SAVED = (TESTBED, "/tmp")
HARMLESS = re.compile(r"^/etc$|^/(testbed|tmp|dev|proc|sys|run)\b|/(__pycache__|\.cache)\b")
KILLED = 137
ROOM_PROBE = "printf %1000000s . >/tmp/.room && : >/tmp/.room"


class ContainerWorkspace:
    """Runs commands itself, because mini-swe-agent's `execute` keeps endless output in memory and
    leaves a command that timed out running in the container."""

    root = TESTBED

    def __init__(self, images: Images, container: str, folder: Path, limits: Limits) -> None:
        self._limits = Limits(limits.output_bytes)  # the container's engine holds the others
        self._images = images
        self._container = container
        self._folder = folder

    def run(self, command: str, timeout_s: float) -> Result:
        variables = (f"--env={item}" for item in (*ENVIRONMENT, "BASH_ENV=/root/.bashrc"))
        start_s = time.monotonic()
        result = self._images.run(
            *("exec", "--workdir", TESTBED, *variables, self._container),
            *(
                "timeout",
                "--signal=KILL",
                f"{timeout_s:g}",
                "sh",
                "-c",
                LIMITED_SHELL,
                "sh",
                command,
            ),
            timeout_s=timeout_s + 5,
            limits=self._limits,
        )
        if result.exit_status and result.output.startswith(ENGINE_GONE):
            raise Disturbed(f"the container engine stopped: {result.output.strip()}")
        lost = result.exit_status and "no such container" in result.output.lower()
        if lost and self._images.run("exec", self._container, "true").exit_status:
            raise Disturbed("the task's container is gone")
        if (
            NO_ROOM.search(result.output)
            and self._images.run("exec", self._container, "sh", "-c", ROOM_PROBE).exit_status
        ):
            raise Disturbed("the container's disk is full")
        if result.exit_status == KILLED and time.monotonic() - start_s >= timeout_s:
            return Result(result.output, -1, f"timed out after {timeout_s:g} seconds")
        return result

    def put(self, name: str, text: str) -> str:
        (self._folder / name).write_bytes(text.encode(errors="replace"))
        self._copy(str(self._folder / name), f"{self._container}:/tmp/{name}")
        return f"/tmp/{name}"

    def files(self) -> Path:
        self._copy(f"{self._container}:{TESTBED}", str(self._folder / "files"))
        return self._folder / "files"

    def save(self) -> str:
        (folder := self._folder / "saved" / new_id()).mkdir(parents=True)
        for path in SAVED:
            self._copy(f"{self._container}:{path}", str(folder))
        return str(folder)

    def restore(self, name: str) -> None:
        # Restarting ends any program that a branch left running, which would go on writing.
        emptied = self._images.run("restart", "-t", "0", self._container)
        if not emptied.exit_status:
            emptied = self.run(f"find {' '.join(SAVED)} -mindepth 1 -delete", 600)
        if emptied.exit_status:
            raise Disturbed(f"cannot put the workspace back: {emptied.problem or emptied.output}")
        for path in SAVED:
            self._copy(f"{name}{path}/.", f"{self._container}:{path}")

    def drop_saved(self) -> None:
        remove_folders([self._folder / "saved"])

    def changed_beyond_copies(self) -> bool:
        changes = self._images.run("diff", self._container)
        paths = {line[2:] for line in changes.output.splitlines()}
        files = paths - {path.rpartition("/")[0] for path in paths}  # a folder changes with them
        return bool(changes.exit_status) or not all(map(HARMLESS.search, files))

    def _copy(self, source: str, target: str) -> None:
        if (copied := self._images.run("cp", source, target)).exit_status:
            raise Disturbed(f"cannot copy {source}: {copied.problem or copied.output}")


@contextmanager
def container_workspace(
    images: Images, image: str, folder: Path, owner: str, network: bool, limits: Limits
) -> Iterator[Workspace]:
    import rig.core.mini  # noqa: F401 (it makes importing mini-swe-agent quiet)

    # isort: split
    from minisweagent.environments.docker import DockerEnvironment

    class Environment(DockerEnvironment):
        def cleanup(self) -> None:
            """Its own is left running in the background, into the next attempt's time."""

    # No --rm, under which Podman may remove the container in the middle of a restart.
    arguments = ["--pull=never", f"--label={LABEL}={owner}", f"--label={ONE}={(own := new_id())}"]
    # Threads count as processes here.
    memory, threads = int((limits.memory_gib or 0) * 1024), 8 * (limits.processes or 0)
    arguments += [f"--memory={memory}m", f"--pids-limit={threads}"] * images.can_limit
    try:
        try:
            environment = Environment(
                image=images.name(image),
                cwd=TESTBED,
                executable=images.program,
                run_args=arguments if network else [*arguments, "--network=none"],
                container_timeout="24h",
                logger=logging.getLogger(__name__),
            )
        except subprocess.SubprocessError as error:
            cause = getattr(error, "stderr", None) or error
            raise Disturbed(f"cannot start a container of {image}: {cause}") from None
        yield ContainerWorkspace(images, str(environment.container_id), folder, limits)
    finally:
        remove_containers(images, own, ONE)


def remove_containers(images: Images, name: str, label: str = LABEL) -> None:
    listed = images.run("ps", "--all", "--quiet", f"--filter=label={label}={name}")
    if ids := re.findall(r"^[0-9a-f]{12,}$", listed.output, re.MULTILINE):
        images.run("kill", *ids)  # Podman's rm would first wait ten seconds for each
        images.run("rm", "--force", "--volumes", *ids)
