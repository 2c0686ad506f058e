"""The cache's layout that vLLM would choose, from the model and the study's `engine.args`."""

import math
import re
from typing import Any

from rig.cache.layout import Layout
from rig.cache.shape import STATE_ALIGNMENT, Shape
from rig.core.errors import BadInput
from rig.study.settings import Study
from rig.study.vllm_flags import flag

GIB = 2**30
GUESSED_STATE_BLOCK = 512
RETENTION = "--prefix-cache-retention-interval"


def shape_for(study: Study, config: dict[str, Any]) -> Shape:
    args = study.engine.args
    if (flag(args, "--kv-cache-dtype") or "").startswith("fp8"):
        return Shape(config, value_bytes=1)
    return Shape(
        config, 4 if (flag(args, "--dtype") or study.engine.dtype) in ("float32", "float") else 2
    )


def layout_for(study: Study, config: dict[str, Any]) -> Layout:
    engine, args, shape = study.engine, study.engine.args, shape_for(study, config)
    size = _block_size(study, shape)

    def blocks_in(size_bytes: float | None) -> int | None:
        if size_bytes and not shape.block_bytes(size):
            raise BadInput("the model's config.json gives no size of a block. Use --blocks.")
        return max(2, int(size_bytes // shape.block_bytes(size))) if size_bytes else None

    retention = None if flag(args, RETENTION) == "None" else _number(args, RETENTION) or 0
    if retention and retention % size:
        raise BadInput(f"engine.args: {RETENTION} must be a multiple of the block size, {size}.")
    memory = _number(args, "--kv-cache-memory-bytes")
    return Layout(
        block_size=size,
        blocks=engine.blocks or blocks_in(memory),
        groups=shape.groups,
        window=shape.window if "window" in shape.groups else 0,
        retention=retention,
        batched_tokens=_number(args, "--max-num-batched-tokens") or Layout.batched_tokens,
        seqs=_number(args, "--max-num-seqs") or Layout.seqs,
        offload_blocks=blocks_in(_number(args, "--kv-offloading-size", unit=GIB)) or 0,
        caching=engine.prefix_caching and flag(args, "--no-enable-prefix-caching") is None,
    )


def _block_size(study: Study, shape: Shape) -> int:
    engine, asked = study.engine, _number(study.engine.args, "--block-size")
    if "block_size" in engine.model_fields_set:
        return engine.block_size
    if "state" in shape.groups:
        least = max(shape.least_block_size() or GUESSED_STATE_BLOCK, asked or 0)
        unit = math.lcm(asked or 1, STATE_ALIGNMENT) if (asked or 0) < least else 1
        return -(-least // unit) * unit
    return asked or (64 if "window" in shape.groups else engine.block_size)


def _number(args: list[str], name: str, unit: int = 1) -> int | None:
    """vLLM reads 2k as 2,000 and 2K as 2,048."""
    if (text := flag(args, name)) is None:
        return None
    if not (parts := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgtKMGT]?)", text)):
        raise BadInput(f"engine.args: {name} needs a number, not '{text}'.")
    base = 1024 if parts[2].isupper() else 1000
    return int(float(parts[1]) * unit * base ** " kmgt".index(parts[2].lower() or " "))
