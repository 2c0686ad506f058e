"""The one clock of the record."""

import time

_EPOCH = time.time() - time.monotonic()


def now_s() -> float:
    """Unix time, but monotonic within a process: setting the system's clock changes no duration."""
    return _EPOCH + time.monotonic()


class Clock:
    """The time in which an engine works. This one is real."""

    def now(self) -> float:
        return now_s()

    def stamp(self) -> float | None:
        """The time for the record, or None where it is unknown."""
        return now_s()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)
