"""Stops a run: by a time of day, or at Ctrl-C."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, time, timedelta

from rig.core.clock import now_s
from rig.core.errors import RigError
from rig.core.terminal import say

SHUTDOWN_S = 20  # kept for stopping the engine
DEFAULT = signal.default_int_handler


class TimeUp(KeyboardInterrupt):
    def __str__(self) -> str:
        return "stopped by --until"


def next_time(of_day: time, now: datetime) -> float:
    moment = datetime.combine(now.date(), of_day)
    return (moment if moment > now else moment + timedelta(days=1)).timestamp()


class Deadline:
    def __init__(self, at_s: float | None) -> None:
        self._at_s = at_s

    def pass_now(self) -> None:
        """For the threads of the cards, which no signal reaches."""
        self._at_s = 0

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


@contextmanager
def finishing_first(attempts: int) -> Iterator[None]:
    """Around attempts that count only together. The first Ctrl-C lets them end, and then stops."""
    in_charge = threading.current_thread() is threading.main_thread()
    if attempts == 1 or not in_charge or signal.getsignal(signal.SIGINT) is not DEFAULT:
        yield
        return

    def offer(*_: object) -> None:
        signal.signal(signal.SIGINT, DEFAULT)
        say(
            f"\nThe {attempts} attempts of this block count only together, so the rig will finish "
            "the block and then stop. Press Ctrl-C again to stop now, and run them all again later."
        )

    signal.signal(signal.SIGINT, offer)
    try:
        yield
    except RigError:
        if signal.getsignal(signal.SIGINT) is offer:
            raise
    finally:
        asked = signal.signal(signal.SIGINT, DEFAULT) is not offer
    if asked:
        raise KeyboardInterrupt
