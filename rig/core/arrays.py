"""Arrays of token ids and of figures."""

from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from rig.core.messages import same_start

Ids = NDArray[np.int32]
Floats = NDArray[np.float64]


def common_prefix(a: Ids, b: Ids) -> int:
    size = min(len(a), len(b))
    if a.base is b.base is not None and a.ctypes.data == b.ctypes.data:  # views of one buffer
        return size
    differs = a[:size] != b[:size]
    return first if size and differs[first := int(differs.argmax())] else size


class Joined:
    """Joins the parts of one prompt after another. A prompt that only adds to the last is written
    behind it in the same buffer, so it is not copied, and comparing the two takes no time."""

    def __init__(self) -> None:
        self._parts: list[bytes] = []
        self._ends = [0]
        self._buffer = np.empty(0, np.int32)

    def of(self, parts: list[bytes]) -> Ids:
        kept = same_start(parts, self._parts)
        start, used = self._ends[kept], self._ends[-1]
        self._parts = parts
        self._ends[kept:] = accumulate((len(part) // 4 for part in parts[kept:]), initial=start)
        fresh, end = np.frombuffer(b"".join(parts[kept:]), np.int32), self._ends[-1]
        old = self._buffer
        if end > len(old) or fresh[: used - start].tobytes() != old[start:used].tobytes():
            self._buffer = np.empty(2 * end, np.int32)  # memory is taken only as it is written
            self._buffer[:start] = old[:start]
        self._buffer[start:end] = fresh
        return self._buffer[:end]
