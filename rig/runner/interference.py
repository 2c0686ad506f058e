"""What a study does to an attempt on purpose, before each call: waits, and losses of the cache."""

import math
import time
from collections.abc import Callable

from rig.files import digest
from rig.meters.clock import now_s

GOLDEN = (math.sqrt(5) - 1) / 2


class Interference:
    """Which calls miss depends on the `seed` and the call's number alone, and never on the arm.

    Each call keeps its cache with chance `rho`. The draws step by the golden ratio from a random
    start, so an attempt's misses are spread evenly, and those of a higher ρ are among a lower's.
    """

    def __init__(
        self, rho: float, seed: object, pause_s: float, wait: Callable[[], None] | None
    ) -> None:
        self._rho = rho
        self._start = int(digest(seed), 16) / 16**16
        self._pause_s = pause_s
        self._wait = wait
        self._calls = 0
        self.paused_s = 0.0

    def keeps_cache(self) -> bool:
        """Returns when the next call may be made."""
        if self._calls and self._pause_s:
            start_s = now_s()
            time.sleep(self._pause_s)
            self.paused_s += now_s() - start_s
        if self._wait:
            self._wait()
        self._calls += 1
        return (self._start + self._calls * GOLDEN) % 1 < self._rho
