"""Runs the planned blocks, and runs again what a fault made invalid."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence

from rig.engines.base import EngineFault, Refused
from rig.meters.calls import new_id
from rig.meters.clock import now_s
from rig.record.claim import record_start
from rig.record.schema import Attempt, Block, Start
from rig.runner.attempt import Arm, Disturbed, measure, raise_if_disturbed
from rig.runner.bench import Bench
from rig.runner.deadline import Deadline, TimeUp
from rig.runner.plan import PlannedBlock
from rig.runner.probes import warm_up
from rig.runner.progress import Progress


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
                unit = self._next_unit(todo)
                failures[unit[0]] += 1
                if failures[unit[0]] >= self._protocol.max_tries:
                    self._progress.say(f"Leaving out {', '.join(unit)} under {planned.arm}.")
                    del todo[: len(unit)]
                if not isinstance(fault, Refused | Disturbed):
                    self._progress.doing("waiting for the engine to start again")
                    self._started(self._bench.restart(fault))

    def _next_unit(self, todo: list[str]) -> list[str]:
        """The tasks that share a cache, and so are valid or are run again together."""
        return list(todo) if self._protocol.cache_scope == "block" else todo[:1]

    def _run_block(self, planned: PlannedBlock, todo: list[str]) -> None:
        """Work through `todo`, taking out each task as it is committed."""
        block = None
        while todo:
            unit = self._next_unit(todo)
            if not self._deadline.allows(self._longest_s):
                raise TimeUp
            block = block or self._open_block(planned)
            start_s = now_s()
            self._run_unit(block, unit)
            self._longest_s = max(self._longest_s, now_s() - start_s)
            del todo[: len(unit)]

    def _run_unit(self, block: Block, tasks: list[str]) -> None:
        bench, salt = self._bench, new_id()
        if bench.needs_reset and not bench.engine.reset():
            raise Refused("the engine did not reset its cache.")
        attempts: list[Attempt] = []
        try:
            for task in tasks:
                self._progress.doing(f"{task} under {block.arm}")
                attempt, fault = measure(bench, block, self._arms[block.arm], task, salt)
                attempts.append(attempt)
                if fault:
                    raise fault
                self._progress.finished(attempt)
        except BaseException:
            for attempt in (attempt for attempt in attempts if attempt.valid):
                attempt.valid, attempt.invalid_reason = False, "the rest of its block was invalid"
                self._progress.again(attempt)
            raise
        finally:
            for attempt in attempts:
                attempt.together = len(attempts)
            bench.writer.commit(*attempts)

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
            with bench.watch() as watch, bench.window() as idle:
                time.sleep(self._protocol.idle_s)
            watch.settle(0, 0)
            raise_if_disturbed(bench, watch, idle)
            idle_w = idle.energy.mean_w
        block = Block(
            block=block_id,
            start=self._start_id,
            arm=planned.arm,
            repeat=planned.repeat,
            shard=planned.shard,
            start_s=start_s,
            ready_s=now_s(),
            reset=reset,
            idle_w=idle_w,
        )
        bench.writer.append(block)
        return block
