"""The cache's layout that vLLM would choose, from the model and the study's `engine.args`."""

import math
import re
from collections import Counter
from typing import Any

from rig.cache.layout import Layout
from rig.cache.shape import STATE_ALIGNMENT, Shape
from rig.core.checklist import Caution
from rig.core.errors import BadInput
from rig.core.grammar import counted
from rig.settings.study import Study
from rig.settings.vllm_flags import flag

GIB = 2**30
GUESSED_STATE_BLOCK = 512
RETENTION = "--prefix-cache-retention-interval"
BATCHED = "--max-num-batched-tokens"
DTYPES = ("--kv-cache-dtype", "--dtype")
NOT_MODELLED = (
    *("--prefix-match-unit", "--speculative-config", "--kv-transfer-config", "--watermark"),
    *("--data-parallel-size", "-dp", "--long-prefill-token-threshold", "--scheduling-policy"),
    *("--no-enable-chunked-prefill", "--disable-hybrid-kv-cache-manager", "--mamba-cache-mode"),
)


def has_8_bit_cache(args: list[str]) -> bool:
    return (flag(args, "--kv-cache-dtype") or "").startswith(("fp8", "int8"))


def cards_in(args: list[str]) -> int:
    return number(args, "--tensor-parallel-size", "-tp") or 1


def shape_for(study: Study, config: dict[str, Any]) -> Shape:
    args = study.engine.args
    if has_8_bit_cache(args):
        return Shape(config, value_bytes=1)
    return Shape(
        config, 4 if (flag(args, "--dtype") or study.engine.dtype) in ("float32", "float") else 2
    )


def layout_for(study: Study, config: dict[str, Any], known: Layout | None = None) -> Layout:
    """What the study does not say comes from the `known` layout of a server, or is assumed."""
    engine, args, shape = study.engine, study.engine.args, shape_for(study, config)
    size = _block_size(study, shape, known)
    loose = "state" in shape.groups and _from_0_36(engine.version, known)
    known = known or Layout(size)
    known_blocks = known.blocks and known.blocks * known.block_size // size
    offload_gib = number(args, "--kv-offloading-size", unit=GIB)

    block_bytes = shape.block_bytes(size)
    if known.block_bytes and engine.dtype == "auto" and flag(args, *DTYPES) is None:
        block_bytes = known.block_bytes * size // known.block_size

    def blocks_in(size_bytes: float | None) -> int | None:
        if size_bytes and not block_bytes:
            raise BadInput("the model's config.json gives no size of a block. Use --blocks.")
        return max(2, int(size_bytes // block_bytes)) if size_bytes else None

    retention = known.retention
    if (given := flag(args, RETENTION)) is not None:
        retention = None if given == "None" else number(args, RETENTION)
    if retention and retention % size:
        raise BadInput(f"engine.args: {RETENTION} must be a multiple of the block size, {size}.")
    if retention and loose:
        raise BadInput(
            f"engine.args: for a hybrid model, vLLM takes only 0 or None as {RETENTION} from 0.36 "
            "on. For an older one, add --set engine.version=0.35.0."
        )
    memory = number(args, "--kv-cache-memory-bytes")
    return Layout(
        block_size=size,
        blocks=engine.blocks or blocks_in(memory) or known_blocks,
        groups=shape.groups,
        window=shape.window if "window" in shape.groups else 0,
        retention=retention,
        batched_tokens=number(args, BATCHED) or known.batched_tokens,
        seqs=number(args, "--max-num-seqs") or known.seqs,
        offload_blocks=known.offload_blocks if offload_gib is None else blocks_in(offload_gib) or 0,
        block_bytes=block_bytes,
        caching=engine.prefix_caching and flag(args, "--no-enable-prefix-caching") is None,
        loose_checkpoints=loose,
    )


def _from_0_36(version: str | None, known: Layout | None) -> bool:
    """A build from source may call itself 0.1.dev, and is taken for a new one."""
    if version is None and known:
        return known.loose_checkpoints
    release = re.match(r"0\.(\d\d)\b", version or "")
    return not release or int(release[1]) >= 36


def describe_layout(layout: Layout, scheduled: bool) -> str:
    if rules := layout.hosted:
        places = f"every {rules.step_tokens} tokens"
        if rules.breakpoints:
            places = f"at the ends of the messages {', '.join(map(str, rules.breakpoints))}"
        return (
            f"Assumed: a hosted cache that stores prompts of {rules.min_tokens:,} tokens or more, "
            f"{places}, and forgets them after {rules.expiry_s:g} s without use."
        )
    kinds = {"full": "full attention", "window": f"a window of {layout.window}", "state": "a state"}
    groups = (f"{count} with {kinds[kind]}" for kind, count in Counter(layout.groups).items())
    parts = ["full attention" if layout.plain else f"groups of layers ({', '.join(groups)})"]
    parts.append(
        f"blocks of {counted(layout.block_size, 'tokens')}"
        if layout.caching
        else "no prefix caching"
    )
    if not layout.plain:
        parts.append(f"retention interval {layout.retention}")
    if scheduled or not layout.plain:
        parts.append(
            f"steps of at most {layout.batched_tokens} tokens and "
            f"{counted(layout.seqs, 'requests')}"
        )
    if layout.offload_blocks:
        parts.append(
            f"an offload tier of {counted(layout.offload_blocks, 'blocks')} that is read at 20 GB/s"
        )
    if layout.block_size == 1:  # the embedded engine's, which no vLLM has
        return f"Assumed: {', '.join(parts)}."
    older = "state" in layout.groups and not layout.loose_checkpoints
    return f"Assumed, as in vLLM {'0.35.0' if older else '0.36.0'}: {', '.join(parts)}."


def check_modelled(study: Study, config: dict[str, Any]) -> str | None:
    """What a prediction cannot know, or leaves out."""
    shape, args, found = Shape(config), study.engine.args, []
    if given := [
        name for name in NOT_MODELLED if any(arg.replace("_", "-").startswith(name) for arg in args)
    ]:
        found.append(f"The prediction does not model {', '.join(given)}, so its hits may be wrong.")
    if "fp4" in (flag(args, "--kv-cache-dtype") or ""):
        found.append("A 4-bit cache is sized as a 16-bit one. Give its true size with --blocks.")
    cards = ("--tensor-parallel-size", "-tp", "--pipeline-parallel-size", "-pp")
    if flag(args, *cards) not in (None, "1") and flag(args, "--kv-cache-memory-bytes"):
        found.append("The cache's bytes are taken as those of all cards together, and not of each.")
    told = study.engine.url or "block_size" in study.engine.model_fields_set
    if "state" in shape.groups and not shape.least_block_size() and not told:
        found.append(
            "The size of this model's state is unknown, so its block size is a guess. Give the "
            "one in vLLM's log with --block-size, or a running server with --url."
        )
    if "chunked_attention" in shape.layer_types:
        found.append("Layers with chunked attention are taken for sliding windows.")
    return Caution(" ".join(found)) if found and not study.engine.hosted else None


def _block_size(study: Study, shape: Shape, known: Layout | None) -> int:
    engine, asked = study.engine, number(study.engine.args, "--block-size")
    if "block_size" in engine.model_fields_set:
        return engine.block_size
    if known and not asked:
        return known.block_size
    if "state" in shape.groups:
        least = max(
            shape.least_block_size(cards_in(engine.args)) or GUESSED_STATE_BLOCK, asked or 0
        )
        unit = math.lcm(asked or 1, STATE_ALIGNMENT) if (asked or 0) < least else 1
        return -(-least // unit) * unit
    return asked or (64 if "window" in shape.groups else engine.block_size)


def number(args: list[str], name: str, *others: str, unit: int = 1) -> int | None:
    """vLLM reads 2k as 2,000 and 2K as 2,048."""
    if (text := flag(args, name, *others)) is None:
        return None
    if not (parts := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgtKMGT]?)", text)):
        raise BadInput(f"engine.args: {name} needs a number, not '{text}'.")
    base = 1024 if parts[2].isupper() else 1000
    return int(float(parts[1]) * unit * base ** " kmgt".index(parts[2].lower() or " "))
