"""All the meters over one stretch of work: an attempt, a crowd of them, or an idle window."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rig.engines.base import EngineFault
from rig.errors import RigError
from rig.meters.calls import Caller
from rig.meters.watch import OTHER_CLIENT, RESTARTED
from rig.record.schema import Attempt
from rig.runner.bench import Bench


class Disturbed(RigError):
    """Something outside the study spoiled a measurement."""


class Metering:
    def __init__(self, bench: Bench) -> None:
        self._bench = bench
        self._watch = bench.watch()
        self.window = bench.window()
        self.callers: list[Caller] = []
        """Those whose requests are ours."""

    @contextmanager
    def on(self) -> Iterator[None]:
        """Raises at its end if the measurement was spoiled."""
        if self._bench.simulated:
            yield
            return
        with self._watch as watch, self.window:
            yield
        watch.settle(
            sum(caller.prompt_tokens for caller in self.callers),
            sum(caller.output_tokens for caller in self.callers),
        )
        if self._bench.study.engine.allow_other_traffic and OTHER_CLIENT in watch.problems:
            watch.problems.remove(OTHER_CLIENT)
            watch.flags.add(OTHER_CLIENT)
        if self.window.energy.gap:
            watch.problems.add("the GPU's telemetry has a gap")
        if RESTARTED in watch.problems:  # and so it must be checked again
            raise EngineFault(RESTARTED)
        if watch.problems:
            raise Disturbed("; ".join(sorted(watch.problems)))

    def share_out(self, lines: Sequence[Attempt], idle_w: float | None) -> None:
        """Give each attempt an equal share of the totals. The first gets all the preemptions."""
        watch, energy = self._watch, self.window.energy
        totals = {
            "energy_j": energy.gross_j,
            "net_energy_j": energy.above(idle_w),
            "counter_j": energy.counter_j,
            "sampled_j": energy.sampled_j,
            "kv_occupancy_s": watch.kv_occupancy_s,
        }
        for line in lines:
            for name, total in totals.items():
                setattr(line, name, None if total is None else total / len(lines))
            line.flags = sorted(watch.flags)
            line.preemptions = watch.preemptions and watch.preemptions * (line is lines[0])
