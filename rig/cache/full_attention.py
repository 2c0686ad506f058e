"""vLLM's prefix cache for full attention, with one request at a time."""

from bisect import bisect_left
from collections import OrderedDict, defaultdict
from hashlib import blake2b

import numpy as np

from rig.core.arrays import Ids, common_prefix

REMEMBERED_SALTS = 128


class BoundedCache:
    """The rules in full, as vLLM 0.32.0 follows them."""

    def __init__(self, block_size: int, blocks: int) -> None:
        self._size = block_size
        # One block is reserved. The others wait in one queue, each with its key or with none.
        self._queue: OrderedDict[int, bytes | None] = OrderedDict.fromkeys(range(blocks - 1))
        self._holders: dict[bytes, list[int]] = {}
        self._latest: dict[str, tuple[Ids, list[bytes]]] = {}  # saves hashing the same start again

    def request(self, prompt: Ids, output: Ids, salt: str) -> int:
        """Serve a request that fits, and give its cached tokens."""
        stored = np.concatenate([prompt, output[:-1]])  # the last token is never fed back
        keys = self._keys(stored, salt)
        held = []
        # Hits stop at the first miss, and leave one token to compute. Of two copies, the older.
        for key in keys[: (len(prompt) - 1) // self._size]:
            if key not in self._holders:
                break
            held.append(self._holders[key][0])
            del self._queue[held[-1]]
        hits = len(held)
        # New blocks come from the front. A full one gets its key even if another has the same.
        for key in keys[hits:]:
            held.append(self._evict())
            self._holders.setdefault(key, []).append(held[-1])
        if len(stored) % self._size:  # a partly filled block is the first to be used again
            self._queue[partial := self._evict()] = None
            self._queue.move_to_end(partial, last=False)
        # Tails go back first, and so are evicted before heads.
        self._queue.update(zip(reversed(held), reversed(keys), strict=True))
        return hits * self._size

    def _keys(self, tokens: Ids, salt: str) -> list[bytes]:
        """A full block's key stands for the salt and every token up to the block's end."""
        before, keys = self._latest.pop(salt, (tokens[:0], []))
        keys = keys[: common_prefix(tokens, before) // self._size]
        data, step = tokens.tobytes(), self._size * tokens.itemsize
        key = keys[-1] if keys else blake2b(salt.encode()).digest()
        for start in range(len(keys) * step, len(data) - step + 1, step):
            keys.append(key := blake2b(key + data[start : start + step], digest_size=16).digest())
        self._latest[salt] = tokens, keys
        if len(self._latest) > REMEMBERED_SALTS:
            del self._latest[next(iter(self._latest))]
        return keys

    def _evict(self) -> int:
        block, key = self._queue.popitem(last=False)
        if key is not None:
            self._holders[key].remove(block)
            if not self._holders[key]:
                del self._holders[key]
        return block


class UnboundedCache:
    """Where nothing is evicted, the rules come down to the longest prefix seen under the salt."""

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
