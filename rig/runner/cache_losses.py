"""Which calls lose their cache on purpose, in a study that sets ρ."""

import math
from collections.abc import Iterator
from itertools import count

from rig.core.ids import digest

GOLDEN = (math.sqrt(5) - 1) / 2


def cache_kept(rho: float, seed: object) -> Iterator[bool]:
    """Whether each call keeps its cache, with chance `rho`. It never depends on the arm.

    The draws step by the golden ratio from a random start, so an attempt's misses are spread
    evenly, and those of a higher ρ are among a lower's.
    """
    start = int(digest(seed), 16) / 16**16
    return ((start + call * GOLDEN) % 1 < rho for call in count(1))
