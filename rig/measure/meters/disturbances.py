"""Watches for what would spoil a measurement, and samples the engine's KV cache."""

import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Self

import numpy as np
import psutil

from rig.core.clock import now_s
from rig.measure.engines.base import Engine, EngineFault, Traffic
from rig.measure.meters.nvml import Card
from rig.record.schema import KvSample

SWAP_LIMIT_BYTES = 64 * 2**20  # a workstation's idle programs page a little at any time
COUNTER_LAG_S = 2
RESTARTED = "the engine was restarted"
OTHER_CLIENT = "another client used the engine"
SHORTEST_S = 1.0  # over less, a desktop's usual flickers would count
WAITING_SHARE = 0.15
OTHER_CORES = 0.25


def strangers(engine_pids: Mapping[Card, set[int]]) -> set[int]:
    """The processes that compute on the metered cards and are not the engine's."""
    return {pid for card, own in engine_pids.items() for pid in card.computing_pids() - own}


def _swapped() -> int:
    swap = psutil.swap_memory()
    return int(swap.sin + swap.sout)


class DisturbanceWatch:
    """A `with` block around a measurement. `problems` make it invalid; `flags` are only shown."""

    def __init__(
        self,
        engine: Engine,
        engine_pids: Mapping[Card, set[int]],
        interval_s: float,
        keep: Callable[[KvSample], None],
    ) -> None:
        self._engine = engine
        self._engine_pids = engine_pids
        self._interval_s = interval_s
        self._keep = keep
        self._samples: list[KvSample] = []
        self._over = threading.Event()
        self._thread = threading.Thread(target=self._look_until_over, daemon=True)
        self.problems: set[str] = set()
        self.flags: set[str] = set()
        self.preemptions: int | None = None

    def __enter__(self) -> Self:
        self._swapped = _swapped()
        self._before = self._look()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._over.set()
        self._thread.join(self._interval_s + 1)  # a hung engine holds it longer
        if _swapped() - self._swapped > SWAP_LIMIT_BYTES:
            self.problems.add("the machine was swapping")

    def check_counters(self, prompt_tokens: int, output_tokens: int) -> None:
        """Hold the engine's counters against the tokens of our own requests."""
        before, deadline = self._before, time.monotonic() + COUNTER_LAG_S
        while (after := self._look()) and before:
            extra = (
                after.prompt_tokens - before.prompt_tokens - prompt_tokens,
                after.output_tokens - before.output_tokens - output_tokens,
            )
            if after.born != before.born or after.prompt_tokens < before.prompt_tokens:
                self.problems.add(RESTARTED)
            elif max(extra) > 0 or before.busy:
                self.problems.add(OTHER_CLIENT)
            elif (min(extra) < 0 or after.busy) and time.monotonic() < deadline:
                time.sleep(0.02)
                continue
            elif after.busy:
                self.problems.add(OTHER_CLIENT)
            elif min(extra) < 0:
                self.problems.add("the engine's counters fell short of its replies")
            if after.preemptions is not None and before.preemptions is not None:
                self.preemptions = max(0, int(after.preemptions - before.preemptions))
            break
        for sample in list(self._samples):
            self._keep(sample)

    @property
    def kv_occupancy_s(self) -> float | None:
        """The cache's used fraction, integrated over time. It needs a sample between the ends."""
        if len(samples := list(self._samples)) < 3:
            return None
        return float(np.trapezoid([s.usage for s in samples], [s.time_s for s in samples]))

    def _look(self) -> Traffic | None:
        if pids := strangers(self._engine_pids):
            self.problems.add(f"another process computed on the GPU (id {min(pids)})")
        for card in self._engine_pids:
            if card.too_hot():
                self.flags.add("the GPU was throttled by heat")
            if card.drawing_pids():
                self.flags.add("a desktop was drawing on the GPU")
        traffic = self._engine.traffic()
        if traffic and traffic.kv_usage is not None:
            self._samples.append(KvSample(time_s=now_s(), usage=traffic.kv_usage))
        return traffic

    def _look_until_over(self) -> None:
        while not self._over.wait(self._interval_s):
            with suppress(EngineFault):  # the attempt's own request will find that out
                self._look()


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
