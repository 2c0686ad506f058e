"""Mooncake's traces, which hold no text: a prompt is its length and a number for each block."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

from rig.core.messages import Request
from rig.logs.formats import Lines, any_object_has
from rig.logs.requests import log_of
from rig.logs.trace import Trace
from rig.wire.parts import count

BLOCK_SIZES = (512, 1024, 256, 128, 64, 32, 16)  # Mooncake's own comes first


class Mooncake:
    def __init__(self) -> None:
        self._lines: list[tuple[float | None, dict[str, Any]]] = []
        self._numbers: dict[object, int] = {}
        self._sizes = list(BLOCK_SIZES)

    def feed(self, line: dict[str, Any]) -> None:
        blocks = [self._numbers.setdefault(key, len(self._numbers)) for key in line["hash_ids"]]
        if not (length := count(line, "input_length")):
            raise ValueError("input_length must be above 0")
        self._sizes = [size for size in self._sizes if math.ceil(length / size) == len(blocks)]
        if not self._sizes:
            raise ValueError(f"{len(blocks)} hash_ids do not fit an input_length of {length}")
        # Alibaba's variant, which has a chat_id, counts in seconds.
        stamp, per_second = line.get("timestamp"), 1 if "chat_id" in line else 1000
        output = count(line, "output_length") or 1
        hashed = {"blocks": blocks, "prompt_tokens": length, "output_tokens": output}
        self._lines.append((None if stamp is None else float(stamp) / per_second, hashed))

    def traces(self) -> Iterator[Trace]:
        size = self._sizes[0]
        requests = [Request(hashed=h | {"size": size}, sent_s=sent_s) for sent_s, h in self._lines]
        what = f"requests known only in blocks of {size} tokens, so that no hit can be finer"
        yield log_of(requests, Counter({what: len(requests)}))


FORMAT = Lines(any_object_has("hash_ids", "input_length"), Mooncake)
