"""The one clock of the record."""

import time

_EPOCH = time.time() - time.monotonic()


def now_s() -> float:
    """Unix time, but monotonic within a process: setting the system's clock changes no duration."""
    return _EPOCH + time.monotonic()
