"""The first half of the fast design: as many attempts at once as the cache holds, unmetered."""

import os
import threading
import time
from collections import Counter
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

from rig.cache.layout import Layout
from rig.core.clock import now_s
from rig.core.errors import Disturbed
from rig.core.ids import new_id
from rig.measure.call.trunk import STOPPED, Member, Trunk
from rig.measure.engines.base import EngineFault, Refused
from rig.measure.loop.attempts import BlockRunner, Running
from rig.measure.loop.blocks import POLL_S, Loop
from rig.measure.loop.deadline import TimeUp
from rig.measure.loop.night import Night
from rig.policies.view import PolicyFailed
from rig.record.schema import Attempt, Block, Grade
from rig.settings.study import MOST_SEATS, Study

UNKNOWN_CACHE_SEATS = 8
OPENING_TOKENS, TOKENS_A_CALL = 3000, 500  # of a long attempt of the published study
GRACE_S = 5
PATIENCE = 0.05  # of the baseline's time, which it may spend waiting for the other arms
GRADERS = threading.Semaphore(max(1, (os.cpu_count() or 1) // 2))


def seats_for(study: Study, layout: Layout | None, max_context: int | None) -> int:
    """As many attempts as the cache holds at their longest."""
    if study.protocol.seats or not (layout and layout.blocks):
        return study.protocol.seats or UNKNOWN_CACHE_SEATS
    longest = min(OPENING_TOKENS + TOKENS_A_CALL * study.agent.max_calls, max_context or 10**9)
    return max(1, min(layout.blocks // layout.blocks_for(longest), layout.seqs, MOST_SEATS))


class _Task(threading.Thread):
    """All the arms' attempts at one task, which are graded and written down together."""

    def __init__(self, loop: Loop, task: str, arms: list[str], turn: AbstractContextManager[Any]):
        super().__init__(name=threading.current_thread().name, daemon=True)
        self._loop, self.task, self.arms = loop, task, arms
        self.trunk, self.begun_s = (
            Trunk(len(arms), turn, PATIENCE * loop.study.agent.max_seconds),
            now_s(),
        )
        self.lines: list[Attempt] = []
        self.grades: list[Grade] = []
        self.faults: list[BaseException] = []

    def run(self) -> None:
        try:
            lines = self._attempt()
            for patch in {line.patch for line in lines if line.valid and line.patch}:
                with GRADERS:
                    self.grades += self._loop.workload.grade_one(self._loop.store, self.task, patch)
            with self.trunk.changed:
                cut_off = self.faults and not self._loop.deadline.allows(0)
                if not self.trunk.stopped and not cut_off:  # else the task is still to be done
                    self._loop.store.commit(*lines)
                    self.lines = lines
        except BaseException as fault:
            self.faults.append(fault)

    def _attempt(self) -> list[Attempt]:
        loop, salt = self._loop, new_id()
        opening: dict[str, Any] = {"block": new_id(), "start": loop.start_id, "task": self.task}
        opening |= {"start_s": self.begun_s, "ready_s": self.begun_s, "repeat": 1, "shard": 1}
        blocks = [Block(arm=arm, reset=False, idle_w=None, **opening) for arm in self.arms]
        loop.store.append(blocks[0])
        runners = list(map(loop.runner_for, blocks))
        with ExitStack() as workspaces:
            pairs = list(zip(runners, self.trunk.members, strict=True))
            try:
                plays = [run.set_up(self.task, salt, workspaces, member) for run, member in pairs]
            except Disturbed as fault:  # without a line, the task would seem to be running still
                self.faults.append(fault)
                return [self._not_begun(blocks[0], fault)]
            threads = [
                threading.Thread(target=_play, args=each, daemon=True)
                for each in zip(plays, self.trunk.members, strict=True)
            ]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
        self.faults = [play.fault for play in plays if play.fault]
        return list(map(self._line, runners, plays))

    def _not_begun(self, block: Block, fault: Disturbed) -> Attempt:
        about: dict[str, Any] = block.model_dump(include={"block", "arm", "task", "repeat"})
        about |= dict.fromkeys(["start_s", "end_s", "tool_s"]) | {"calls": 0, "valid": False}
        about |= {"source": self._loop.workload.source, "status": "Disturbed"}
        return Attempt(attempt_id=new_id(), invalid_reason=str(fault), **about)

    def _line(self, runner: BlockRunner, play: Running) -> Attempt:
        found = {} if play.fault else runner.review(play, cold=False, crowded=True)
        flags = sorted(play.conversations.shared.flags)
        line = runner.line(play, play.fault, found | {"flags": flags, "together": len(self.arms)})
        line.crowded_s, line.start_s, line.end_s = (self.begun_s, now_s()), None, None
        line.tool_s, preload = None, runner.arm.preloads.get(self.task)
        line.preload = preload.sha256 if preload else None
        return line


def _play(play: Running, member: Member) -> None:
    try:
        try:
            play.run(lambda: None)
        finally:
            member.end(failed=bool(play.fault))
    except BaseException as fault:
        play.fault = play.fault or fault


class Crowd:
    """One engine's share of the tasks."""

    def __init__(self, loop: Loop, night: Night) -> None:
        self._loop, self._night, self._tries = loop, night, Counter[str]()
        self._running: list[_Task] = []
        self._fault: EngineFault | Disturbed | None = None
        self._longest_s = 0.0
        several = "protocol.concurrency" in loop.session.engine.takes
        self._turn = nullcontext() if several else threading.Lock()
        facts = loop.session.facts
        self._seats = seats_for(loop.study, facts.layout, facts.max_context) if several else 1

    def run(self) -> None:
        try:
            while not self._night.tasks.over:
                for task in [each for each in self._running if not each.is_alive()]:
                    if task.faults and not self._loop.deadline.allows(0):
                        raise TimeUp  # a stop ends the engine's calls, and that is no fault
                    self._running.remove(task)
                    self._settle(task)
                if not self._admit():
                    time.sleep(POLL_S)
        finally:
            for task in self._running:
                task.trunk.stop()
            end_s = now_s() + GRACE_S
            for task in self._running:
                task.join(max(0, end_s - now_s()))
                self._night.note(task.task, task.lines, task.grades, over=False)
                self._night.tasks.done(task.task)

    def _admit(self) -> bool:
        loop, load = self._loop, sum(task.trunk.load for task in self._running)
        loop.progress.doing(f"{len(self._running)} tasks at once")
        if self._fault or not loop.deadline.allows(self._longest_s):
            if self._running:
                return False
            if not (fault := self._fault):
                raise TimeUp
            self._fault = None
            loop.recover(fault)
        # Tasks that are being graded hold no seat, but must not pile up.
        if load >= self._seats or len(self._running) > 2 * self._seats:
            return False
        if (task := self._night.tasks.take()) is None:
            return False
        if arms := self._night.arms_for(task):
            self._running.append(_Task(loop, task, arms, self._turn))
            self._running[-1].start()
        else:
            self._night.tasks.done()
        return True

    def _settle(self, task: _Task) -> None:
        loop, night = self._loop, self._night
        fault = next(iter(sorted(task.faults, key=lambda each: str(each) == STOPPED)), None)
        self._longest_s = max(self._longest_s, now_s() - task.begun_s)
        self._tries[task.task] += bool(fault) and not loop.is_patient_with(fault)
        again = isinstance(fault, EngineFault | Disturbed)
        again &= self._tries[task.task] < loop.study.protocol.max_tries
        night.note(task.task, task.lines, task.grades, over=not again)
        night.tasks.done(task.task if again else None)
        for line in (line for line in task.lines if line.valid):
            loop.progress.finished(line)
        loop.progress.graded(task.grades)
        loop.progress.expect(night.to_attempt(), night.decided)
        if isinstance(fault, EngineFault | Disturbed):
            loop.progress.say(f"Invalid, {'to be run again' if again else 'and left out'}: {fault}")
            if not self._fault or isinstance(self._fault, Refused | Disturbed):
                self._fault = fault
        elif isinstance(fault, PolicyFailed) and {*task.arms} <= {a for a, _ in night.attempts}:
            loop.progress.say(f"Leaving out an attempt at {task.task}: {fault}")
        elif fault:  # such as a policy that has never worked
            raise fault
        else:
            loop.went_well()
            loop.between_blocks()
