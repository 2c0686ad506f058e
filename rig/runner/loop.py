"""Runs the planned blocks, and runs again what a fault made invalid."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence

from rig.engines.base import EngineFault
from rig.engines.client import Refused
from rig.meters.calls import new_id
from rig.meters.clock import now_s
from rig.policies.spec import Policy
from rig.record.claim import record_start
from rig.record.schema import Block, Start
from rig.runner.attempt import measure
from rig.runner.bench import Bench
from rig.runner.checks import warm_up
from rig.runner.plan import PlannedBlock
from rig.runner.progress import Progress


class Loop:
    def __init__(self, bench: Bench, policies: Mapping[str, Policy], progress: Progress) -> None:
        self._bench = bench
        self._policies = policies
        self._progress = progress
        self._start_id = ""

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
            except EngineFault as fault:
                failures[todo[0]] += 1
                if failures[todo[0]] >= self._bench.study.protocol.max_tries:
                    self._progress.say(f"Leaving out {todo.pop(0)} under {planned.arm}: {fault}")
                if not isinstance(fault, Refused):
                    self._progress.doing("starting the engine again")
                    self._started(self._bench.restart(fault))

    def _run_block(self, planned: PlannedBlock, todo: list[str]) -> None:
        """Work through `todo`, taking out each task as it is finished."""
        block = self._open_block(planned.arm)
        while todo:
            self._progress.doing(f"{todo[0]} under {planned.arm}")
            policy = self._policies[planned.arm]
            attempt, fault = measure(self._bench, block, policy, todo[0], planned.repeat)
            self._bench.writer.commit(attempt)
            if fault is None or isinstance(fault, EngineFault):
                self._progress.finished(attempt)
            if fault:
                raise fault
            todo.pop(0)

    def _open_block(self, arm: str) -> Block:
        bench, block_id, start_s = self._bench, new_id(), now_s()
        self._progress.doing(f"warming up for {arm}")
        warm_up(bench.caller(block_id, arm), bench.tokenizer, bench.workload.tools)
        idle_w = None
        if bench.cards:
            self._progress.doing(f"measuring idle power for {arm}")
            with bench.window() as idle:
                time.sleep(bench.study.protocol.idle_s)
            idle_w = idle.energy.mean_w
        block = Block(block=block_id, start=self._start_id, arm=arm, start_s=start_s, idle_w=idle_w)
        bench.writer.append(block)
        return block
