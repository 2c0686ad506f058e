"""The images of SWE-bench's tasks, in Docker or Podman."""

import json
import os
import platform
import re
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from rig.core.errors import BadInput, RigError
from rig.core.grammar import counted
from rig.core.process import Limits, Result, run_command
from rig.core.terminal import say
from rig.settings.study import TaskSettings

ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
RATE_LIMITED = re.compile(r"toomanyrequests|too many requests|rate limit", re.IGNORECASE)
RATE_LIMIT_WAIT_S = 600
RATE_LIMIT_WAITS = 42  # seven hours; an anonymous quota comes back within six
MATPLOTLIB_UID = 197_609  # owns files in that repository's images


class Images:
    def __init__(self, settings: TaskSettings) -> None:
        wanted = ("docker", "podman") if settings.containers == "auto" else (settings.containers,)
        programs = [name for name in wanted if shutil.which(name)]
        if not programs:
            raise BadInput(f"these tasks run in containers. Install {' or '.join(wanted)}.")
        self._registry = settings.registry
        for self.program in programs:
            if (info := self.run("info")).exit_status == 0:
                self._rootless = bool(re.search(r"^\s*rootless(: true)?$", info.output, re.M))
                # Podman lists the controllers that it may use. Docker warns of those that it lacks.
                listed = all(f"- {name}\n" in info.output for name in ("memory", "pids"))
                self.can_limit = listed or self.program == "docker"
                return
        raise BadInput(
            f"{self.program} is installed, but its engine does not answer. Start it, and make "
            f"sure that this user may use it: {info.output.strip()[-300:]}"
        )

    def run(self, *args: str, timeout_s: float = 300, limits: Limits = Limits()) -> Result:  # noqa: B008
        return run_command([self.program, *args], timeout_s, limits=limits)

    def name(self, image: str) -> str:
        """The image's full name, which Podman needs, in the study's registry if it names one."""
        host, slash, rest = image.partition("/")
        if not (slash and re.search(r"[.:]|^localhost$", host)):
            host, rest = "docker.io", image
        return f"{(self._registry or host).rstrip('/')}/{rest}"

    def inspect(self, image: str) -> dict[str, Any] | None:
        found = self.run("image", "inspect", self.name(image))
        if found.exit_status:
            return None
        start = ("\n" + found.output).index("\n[")  # warnings may come before it
        (facts,), _ = json.JSONDecoder().raw_decode(found.output, start)
        return {key: facts.get(key) for key in ("Id", "RepoDigests", "Architecture")}

    def pull(self, image: str) -> None:
        """Fetch an image unless it is here. The engine keeps the layers of an interrupted pull."""
        for _ in range(RATE_LIMIT_WAITS):
            if self.inspect(image):
                return
            say(f"Pulling {self.name(image)}")
            pulled = self.run("pull", "--quiet", self.name(image), timeout_s=7200)
            if not pulled.exit_status:
                return
            if not RATE_LIMITED.search(pulled.output):
                break
            say(f"The registry limits pulls. Waiting {RATE_LIMIT_WAIT_S // 60} minutes.")
            time.sleep(RATE_LIMIT_WAIT_S)
        raise RigError(f"cannot pull {self.name(image)}: {pulled.problem or pulled.output[-500:]}")

    def check(self, images: list[str]) -> dict[str, Any]:
        """Refuse images that are missing or cannot run here, and give the digests of the rest."""
        if self._rootless and any("matplotlib" in image for image in images):
            _check_id_range(Path("/etc/subuid"))
        found = {image: self.inspect(image) for image in images}
        if missing := [image for image, facts in found.items() if not facts]:
            raise BadInput(
                f"{counted(len(missing), 'images are')} not here, such as {self.name(missing[0])}. "
                "Fetch them with: rig prepare STUDY"
            )
        here = ARCHITECTURES.get(platform.machine(), platform.machine())
        for image, facts in found.items():
            if facts and facts["Architecture"] != here:
                raise BadInput(
                    f"{image} is built for {facts['Architecture']}, and this machine is {here}. "
                    "Emulation would distort the times: run the rig on a machine of that kind, "
                    "attached to this one's engine, or name other builds in tasks.registry."
                )
        return found


def _check_id_range(subuid: Path) -> None:
    import pwd

    me = (str(os.getuid()), pwd.getpwuid(os.getuid()).pw_name)
    with suppress(OSError, ValueError):  # ranges that come from a directory service are not here
        ranges = [line.split(":") for line in subuid.read_text().split()]
        ids = sum(int(count) for user, _, count in ranges if user in me)
        if 0 < ids < MATPLOTLIB_UID:
            raise BadInput(
                f"matplotlib's images hold files of user {MATPLOTLIB_UID}, and this rootless "
                f"engine has {ids} ids. Give yourself 262144 in /etc/subuid and /etc/subgid."
            )
