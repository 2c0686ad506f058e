"""Notices when other programs keep the rig, or an engine that it started, from the processor."""

from contextlib import suppress
from pathlib import Path

import psutil

from rig.core.clock import now_s

SHORTEST_S = 1.0  # over less, a desktop's usual flickers would count
WAITING_SHARE = 0.15
OTHER_CORES = 0.25


class Contention:
    """From its making on. Our own threads also wait for each other, so both must hold: one of
    them waited for a core, and other programs used some."""

    def __init__(self, engine_pids: set[int]) -> None:
        self._processes = [psutil.Process()]
        with suppress(psutil.Error):
            self._processes += map(psutil.Process, engine_pids - {self._processes[0].pid})
        self._start_s, self._waits, self._others_s = now_s(), self._waited(), self._others()

    def found(self) -> bool:
        seconds, waits = now_s() - self._start_s, self._waited()
        waited_s = max((wait - self._waits.get(key, 0) for key, wait in waits.items()), default=0)
        return (
            seconds >= SHORTEST_S
            and waited_s >= WAITING_SHARE * seconds
            and self._others() - self._others_s >= OTHER_CORES * seconds
        )

    def _waited(self) -> dict[Path, float]:
        """The seconds for which each thread has been ready to run, and has had no core."""
        waits = {}
        for process in self._processes:
            with suppress(OSError):
                for file in Path(f"/proc/{process.pid}/task").glob("*/schedstat"):
                    with suppress(OSError):
                        waits[file] = int(file.read_text().split()[1]) / 1e9
        return waits

    def _others(self) -> float:
        """The processor's busy seconds, less ours and those of our finished commands."""
        times = psutil.cpu_times()
        busy_s = times.user + times.nice + times.system
        for process in self._processes:
            with suppress(psutil.Error):
                busy_s -= sum(process.cpu_times()[:4])
        return busy_s
