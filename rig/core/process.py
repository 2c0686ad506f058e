"""Child processes that cannot outlive the rig, whatever they start and however it ends."""

import os
import signal
import subprocess
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

MAX_OUTPUT_BYTES = 8_000_000

# A watchdog in the group waits on a pipe that only the rig holds open. The kernel closes the pipe
# when the rig dies, by kill -9 too, and the watchdog then kills the group.
_WATCHED = """exec 3<&0 </dev/null
( (trap '' TERM; read _ <&3; kill -KILL 0) >/dev/null 2>&1 & )
exec "$@" 3<&-"""


class ProcessGroup:
    """A program and its descendants, with standard output and error joined."""

    def __init__(
        self,
        argv: Sequence[str],
        output: IO[bytes] | int,
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
    ) -> None:
        self.leader = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHED, "sh", *argv],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=subprocess.STDOUT,
            env=env,
            cwd=cwd,
            start_new_session=True,
        )
        self._stopped = False

    def signal(self, number: signal.Signals) -> None:
        # Until stop(), the watchdog keeps the group's id from being given to another process.
        if not self._stopped:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.leader.pid, number)

    def stop(self, grace_s: float = 0) -> None:
        try:
            if grace_s:
                self.signal(signal.SIGTERM)
                with suppress(subprocess.TimeoutExpired):
                    self.leader.wait(grace_s)
        finally:
            self.signal(signal.SIGKILL)
            self._stopped = True
            self.leader.wait()
            assert self.leader.stdin
            self.leader.stdin.close()


@dataclass(frozen=True)
class Result:
    output: str
    exit_status: int
    problem: str = ""
    """Why the command was cut short, if it was."""


def run_command(
    argv: Sequence[str],
    timeout_s: float,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
) -> Result:
    """Run a command within limits on time and output, and end whatever it left running."""
    group = ProcessGroup(argv, subprocess.PIPE, env, cwd)
    output = bytearray()
    problems: list[str] = []

    def cut_short(problem: str) -> None:
        problems.append(problem)
        group.signal(signal.SIGKILL)

    def collect() -> None:
        assert group.leader.stdout
        with group.leader.stdout as pipe:
            while chunk := os.read(pipe.fileno(), 1 << 16):
                output.extend(chunk)
                if len(output) > MAX_OUTPUT_BYTES:
                    return cut_short(f"printed more than {MAX_OUTPUT_BYTES} bytes")

    reader = threading.Thread(target=collect, daemon=True)
    # A timer, because wait(timeout) polls and would add up to 50 ms to the measured tool time.
    timer = threading.Timer(timeout_s, cut_short, [f"timed out after {timeout_s:g} seconds"])
    try:
        reader.start()
        timer.start()
        status = group.leader.wait()
    finally:
        timer.cancel()
        group.stop()
    reader.join(1)  # a process that left the group may hold the pipe open
    text = bytes(output[:MAX_OUTPUT_BYTES]).decode(errors="replace")
    return Result(text, -1, problems[0]) if problems else Result(text, status)
