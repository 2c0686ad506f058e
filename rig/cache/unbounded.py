"""A cache that loses nothing, with one request at a time."""

from bisect import bisect_left
from collections import defaultdict
from dataclasses import replace

import numpy as np

from rig.cache.hosted import HostedCache
from rig.cache.layout import Layout
from rig.cache.scheduler import Scheduler
from rig.core.arrays import Ids, common_prefix


class UnboundedCache:
    """For full attention, the rules then come down to the longest prefix seen under the salt."""

    def __init__(self, block_size: int) -> None:
        self._size = block_size
        self._sorted: dict[str, list[bytes]] = defaultdict(list)

    def request(self, prompt: Ids, output: Ids, salt: str) -> int:
        earlier, stored = self._sorted[salt], prompt.tobytes() + output[:-1].tobytes()
        # In sorted order, the longest common prefix is with a neighbour.
        at = bisect_left(earlier, stored)
        shared = 0
        for neighbour in earlier[max(at - 1, 0) : at + 1]:
            shared = max(shared, common_prefix(prompt, np.frombuffer(neighbour, np.int32)))
        if at and stored.startswith(earlier[at - 1]):
            earlier[at - 1] = stored
        else:
            earlier.insert(at, stored)
        return min(shared, len(prompt) - 1) // self._size * self._size


def unbounded(layout: Layout) -> UnboundedCache | Scheduler | HostedCache:
    if layout.hosted:
        return HostedCache(layout.hosted)  # nothing expires in it unless it is told the time
    if layout.plain or not layout.caching:
        return UnboundedCache(layout.block_size if layout.caching else 2**62)
    return Scheduler(replace(layout, blocks=None, offload_blocks=0))
