"""Lets the arms of a task share their start.

Each arm's attempt runs in a thread, and announces each call or command before it takes that step.
The first arm takes its steps for all that announced the same. An arm that announces another gets a
copy of the workspace as it is then, and goes on by itself.
"""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from rig.core.clock import now_s
from rig.core.errors import Disturbed, RigError
from rig.measure.engines.base import ContextOverflow

T = TypeVar("T")
LEAST_PATIENCE_S = 0.2
STOPPED = "the attempt whose start it shared was stopped"


class Trunk:
    def __init__(
        self, arms: int, engine_turn: AbstractContextManager[Any], patience_s: float
    ) -> None:
        """`engine_turn` is held during a call, for an engine that takes one at a time. The
        first arm waits `patience_s` in all for the others' policies, since its own clock runs."""
        self.patience_s = patience_s
        self.engine_turn, self.changed, self.stopped = engine_turn, threading.Condition(), False
        self.members = [Member(self, follows=n > 0) for n in range(arms)]

    def stop(self) -> None:
        with self.changed:
            self.stopped = True
            self.changed.notify_all()

    @property
    def load(self) -> float:
        """The attempts that use the cache, and half of those that soon may."""
        return sum(0.5 if each.follows else 1 for each in self.members if not each.ended)


class Member:
    """One arm's attempt."""

    def __init__(self, trunk: Trunk, follows: bool) -> None:
        self._trunk, self.follows, self.ended = trunk, follows, False
        self.place: Any = None
        """Its workspace, which can `take_over` the state of another."""
        self._announced: list[object] = []
        self._outcome: Callable[[], Any] | None = None

    def call(self, key: object, request: Callable[[], T]) -> T:
        def in_turn() -> T:
            with self._trunk.engine_turn:
                return request()

        return self.step(key, in_turn)

    def step(self, key: object, take: Callable[[], T]) -> T:
        """Steps with equal keys are the same. It `follows` still if another took this one."""
        if self is self._trunk.members[0]:
            return self._lead(key, take)
        if self.follows:
            with self._trunk.changed:
                self._announced = [key]
                self._trunk.changed.notify_all()
                self._wait(lambda: bool(self._outcome) or not self.follows)
                outcome, self._outcome = self._outcome, None
            if outcome:
                return outcome()  # type: ignore[no-any-return]
        self._wait(lambda: True)
        return take()

    def end(self, failed: bool) -> None:
        try:
            if self is self._trunk.members[0] and not failed:
                self._lead(object(), lambda: None)
        finally:
            with self._trunk.changed:
                self.ended = True
                if self is self._trunk.members[0]:
                    self._tell(self._followers(), _raising(Disturbed(STOPPED)))
                self._trunk.changed.notify_all()

    def _followers(self) -> list["Member"]:
        return [each for each in self._trunk.members if each.follows and not each.ended]

    def _lead(self, key: object, take: Callable[[], T]) -> T:
        start_s, patience_s = now_s(), max(LEAST_PATIENCE_S, self._trunk.patience_s)
        self._wait(lambda: all(each._announced for each in self._followers()), patience_s)
        self._trunk.patience_s -= now_s() - start_s
        for other in (each for each in self._followers() if each._announced != [key]):
            other.place.take_over(self.place)
            with self._trunk.changed:
                other.follows = False
                self._trunk.changed.notify_all()
        try:
            result = take()
        except ContextOverflow as refusal:
            self._tell(self._followers(), _raising(refusal))
            raise
        self._tell(self._followers(), lambda: result)
        return result

    def _tell(self, followers: list["Member"], outcome: Callable[[], Any]) -> None:
        with self._trunk.changed:
            for each in followers:
                each._announced, each._outcome = [], each._outcome or outcome
            self._trunk.changed.notify_all()

    def _wait(self, until: Callable[[], bool], seconds: float | None = None) -> None:
        with self._trunk.changed:
            self._trunk.changed.wait_for(lambda: self._trunk.stopped or until(), seconds)
            if self._trunk.stopped:
                raise Disturbed(STOPPED)


def _raising(error: RigError) -> Callable[[], None]:
    def outcome() -> None:
        raise type(error)(str(error))

    return outcome
