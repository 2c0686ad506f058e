"""Child processes that cannot outlive the rig, whatever they start and however it ends."""

import math
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import psutil

MAX_OUTPUT_BYTES = 8_000_000
LOOK_EVERY_S = 0.1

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


@dataclass(frozen=True)
class Limits:
    """On a command and all that it starts."""

    output_bytes: int = MAX_OUTPUT_BYTES
    memory_gib: float | None = None
    processes: int | None = None

    def broken_by(self, pid: int, ram_disks_before: int) -> str | None:
        try:
            family = [leader := psutil.Process(pid), *leader.children(recursive=True)]
        except psutil.Error:
            return None
        if self.processes and len(family) > self.processes:
            return f"ran more than {self.processes} processes at once"
        room = (self.memory_gib or math.inf) * 2**30 - max(0, _ram_disks() - ram_disks_before)
        # The second count shares out the pages that processes have in common, but is slow.
        if _total(family, lambda p: p.memory_info().rss) > room < _total(family, _own_bytes):
            return f"used more than {self.memory_gib:g} GiB of memory"
        return None


def _ram_disks() -> int:
    return psutil.virtual_memory().shared


def _own_bytes(process: psutil.Process) -> int:
    return process.memory_full_info().pss


def _total(processes: list[psutil.Process], size: Callable[[psutil.Process], int]) -> int:
    total = 0
    for process in processes:
        with suppress(psutil.Error):
            total += size(process)
    return total


def run_command(
    argv: Sequence[str],
    timeout_s: float,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    limits: Limits = Limits(),
) -> Result:
    """Run a command within its limits, and end whatever it left running."""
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
                if len(output) > limits.output_bytes:
                    return cut_short(f"printed more than {limits.output_bytes} bytes")

    def watch() -> None:
        """In a thread, because wait(timeout) polls and would add up to 50 ms to the tool time."""
        deadline, ram_disks = time.monotonic() + timeout_s, _ram_disks()
        while not over.wait(min(LOOK_EVERY_S, deadline - time.monotonic())):
            if time.monotonic() >= deadline:
                return cut_short(f"timed out after {timeout_s:g} seconds")
            if limits.memory_gib and (problem := limits.broken_by(group.leader.pid, ram_disks)):
                return cut_short(problem)

    over = threading.Event()
    reader = threading.Thread(target=collect, daemon=True)
    try:
        reader.start()
        threading.Thread(target=watch, daemon=True).start()
        status = group.leader.wait()
    finally:
        over.set()
        group.stop()
    reader.join(1)  # a process that left the group may hold the pipe open
    text = bytes(output[: limits.output_bytes]).decode(errors="replace")
    return Result(text, -1, problems[0]) if problems else Result(text, status)
