"""Runs the planned blocks, and runs again what a fault made invalid."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rig.core.clock import now_s
from rig.core.ids import new_id
from rig.engines.base import EngineFault, Refused
from rig.meters.station import Disturbed
from rig.record.schema import Block, Start
from rig.record.store import Store
from rig.runner.attempts import Arm, BlockRunner
from rig.runner.deadline import Deadline, TimeUp
from rig.runner.plan import PlannedBlock
from rig.runner.progress import Progress
from rig.runner.session import Session
from rig.study.settings import ProtocolSettings
from rig.workloads.base import Workload


@dataclass
class Loop:
    protocol: ProtocolSettings
    workload: Workload
    session: Session
    store: Store
    progress: Progress
    arms: Mapping[str, Arm]
    deadline: Deadline
    _start_id: str = ""
    _longest_s: float = 0.0

    def run(self, blocks: Sequence[PlannedBlock]) -> None:
        self.progress.doing("starting the engine")
        self._started(self.session.start())
        self.progress.begin()
        for planned in blocks:
            self._finish(planned)
            self.progress.doing("grading")
            self.workload.grade(self.store)

    def _started(self, start: Start) -> None:
        self.store.record_start(start)
        self._start_id = start.start

    def _finish(self, planned: PlannedBlock) -> None:
        """After each fault, the tasks that are left go on in a new block."""
        todo = list(planned.tasks)
        failures: Counter[str] = Counter()
        while todo:
            try:
                self._run_block(planned, todo)
            except (EngineFault, Disturbed) as fault:
                self.progress.say(f"Invalid, under {planned.arm}: {fault}")
                tasks = self._next_together(planned, todo)
                failures[tasks[0]] += 1
                if failures[tasks[0]] >= self.protocol.max_tries:
                    self.progress.say(f"Leaving out {', '.join(tasks)} under {planned.arm}.")
                    del todo[: len(tasks)]
                if not isinstance(fault, Refused | Disturbed):
                    self.progress.doing("waiting for the engine to start again")
                    self._started(self.session.restart(fault))

    def _next_together(self, planned: PlannedBlock, todo: list[str]) -> list[str]:
        """The tasks that share a cache, and so are valid or are run again together."""
        shared = self.protocol.cache_scope == "block" or planned.concurrency > 1
        return list(todo) if shared else todo[:1]

    def _run_block(self, planned: PlannedBlock, todo: list[str]) -> None:
        """Work through `todo`, taking out each task as it is committed."""
        runner = None
        while todo:
            tasks = self._next_together(planned, todo)
            if not self.deadline.allows(self._longest_s):
                raise TimeUp
            runner = runner or self._open_block(planned)
            start_s = now_s()
            self.session.start_cold()
            runner.run(tasks)
            self._longest_s = max(self._longest_s, now_s() - start_s)
            del todo[: len(tasks)]

    def _open_block(self, planned: PlannedBlock) -> BlockRunner:
        block_id, start_s = new_id(), now_s()
        self.progress.doing(f"warming up and idling for {planned.arm}")
        reset, idle_w = self.session.ready_block(block_id, planned.arm)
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
        self.store.append(block)
        arm = self.arms[planned.arm]
        return BlockRunner(
            self.protocol, self.workload, self.session, self.store, self.progress, block, arm
        )
