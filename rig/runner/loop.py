"""Runs the planned blocks, and runs again what a fault made invalid."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence

from rig.engines.base import EngineFault, Refused
from rig.meters.calls import new_id
from rig.meters.clock import now_s
from rig.record.claim import record_start
from rig.record.schema import Block, Start
from rig.runner.attempt import Arm
from rig.runner.bench import Bench
from rig.runner.deadline import Deadline, TimeUp
from rig.runner.metering import Disturbed, Metering
from rig.runner.plan import PlannedBlock
from rig.runner.probes import warm_up
from rig.runner.progress import Progress
from rig.runner.unit import run_unit


class Loop:
    def __init__(
        self, bench: Bench, arms: Mapping[str, Arm], progress: Progress, deadline: Deadline
    ) -> None:
        self._bench = bench
        self._arms = arms
        self._progress = progress
        self._deadline = deadline
        self._protocol = bench.study.protocol
        self._start_id = ""
        self._longest_s = 0.0

    def run(self, blocks: Sequence[PlannedBlock]) -> None:
        self._progress.doing("starting the engine")
        self._started(self._bench.start())
        self._progress.begin()
        for planned in blocks:
            self._finish(planned)
            self._progress.doing("grading")
            self._bench.workload.settle(self._bench.writer)

    def _started(self, start: Start) -> None:
        record_start(self._bench.writer, start)
        self._start_id = start.start
        if self._bench.why_no_energy:
            self._progress.say(f"Energy will not be measured: {self._bench.why_no_energy}.")

    def _finish(self, planned: PlannedBlock) -> None:
        """After each fault, the tasks that are left go on in a new block."""
        todo = list(planned.tasks)
        failures: Counter[str] = Counter()
        while todo:
            try:
                self._run_block(planned, todo)
            except (EngineFault, Disturbed) as fault:
                self._progress.say(f"Invalid, under {planned.arm}: {fault}")
                unit = self._next_unit(planned, todo)
                failures[unit[0]] += 1
                if failures[unit[0]] >= self._protocol.max_tries:
                    self._progress.say(f"Leaving out {', '.join(unit)} under {planned.arm}.")
                    del todo[: len(unit)]
                if not isinstance(fault, Refused | Disturbed):
                    self._progress.doing("waiting for the engine to start again")
                    self._started(self._bench.restart(fault))

    def _next_unit(self, planned: PlannedBlock, todo: list[str]) -> list[str]:
        """The tasks that share a cache, and so are valid or are run again together."""
        shared = self._protocol.cache_scope == "block" or planned.concurrency > 1
        return list(todo) if shared else todo[:1]

    def _run_block(self, planned: PlannedBlock, todo: list[str]) -> None:
        """Work through `todo`, taking out each task as it is committed."""
        block = None
        while todo:
            unit = self._next_unit(planned, todo)
            if not self._deadline.allows(self._longest_s):
                raise TimeUp
            block = block or self._open_block(planned)
            start_s = now_s()
            if self._bench.needs_reset and not self._bench.engine.reset():
                raise Refused("the engine did not reset its cache.")
            run_unit(self._bench, block, self._arms[block.arm], unit, self._progress)
            self._longest_s = max(self._longest_s, now_s() - start_s)
            del todo[: len(unit)]

    def _open_block(self, planned: PlannedBlock) -> Block:
        bench, block_id, start_s = self._bench, new_id(), now_s()
        self._progress.doing(f"waiting for quiet, and warming up for {planned.arm}")
        bench.wait_for_quiet(self._protocol.patience_s)
        reset = not bench.study.engine.allow_other_traffic and bench.engine.reset()
        if not bench.simulated:
            warm_up(bench.caller(block_id, planned.arm), bench.tokenizer, bench.workload.tools)
        idle_w = None
        if bench.cards:
            self._progress.doing(f"measuring idle power for {planned.arm}")
            with (idle := Metering(bench)).on():
                time.sleep(self._protocol.idle_s)
            idle_w = idle.window.energy.mean_w
        block = Block(
            block=block_id,
            start=self._start_id,
            arm=planned.arm,
            repeat=planned.repeat,
            shard=planned.shard,
            rho=planned.rho,
            concurrency=planned.concurrency,
            start_s=start_s,
            ready_s=now_s(),
            reset=reset,
            idle_w=idle_w,
        )
        bench.writer.append(block)
        return block
