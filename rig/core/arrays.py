"""Arrays of token ids and of figures."""

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int32]
Floats = NDArray[np.float64]


def common_prefix(a: Ids, b: Ids) -> int:
    size = min(len(a), len(b))
    differs = a[:size] != b[:size]
    return first if size and differs[first := int(differs.argmax())] else size
