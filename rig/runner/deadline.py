"""Stops a run by a time of day."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, time, timedelta

from rig.core.clock import now_s

SHUTDOWN_S = 20  # kept for stopping the engine


class TimeUp(KeyboardInterrupt):
    def __str__(self) -> str:
        return "stopped by --until"


def next_time(of_day: time, now: datetime) -> float:
    moment = datetime.combine(now.date(), of_day)
    return (moment if moment > now else moment + timedelta(days=1)).timestamp()


class Deadline:
    def __init__(self, at_s: float | None) -> None:
        self._at_s = at_s

    def allows(self, seconds: float) -> bool:
        return self._at_s is None or now_s() + seconds + SHUTDOWN_S < self._at_s

    @contextmanager
    def enforced(self) -> Iterator[None]:
        """Raise TimeUp in work that turns out to take longer than was expected of it."""
        if self._at_s is None:
            yield
            return

        def ring(*_: object) -> None:
            raise TimeUp

        before = signal.signal(signal.SIGALRM, ring)
        signal.setitimer(signal.ITIMER_REAL, max(0.01, self._at_s - SHUTDOWN_S - now_s()))
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, before)
