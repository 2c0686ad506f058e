"""Works out the cache's layout that vLLM would choose, from the model and `engine.args`.

A model's layers are of three kinds. "full" attends to every token, "window" to a sliding window,
and "state" keeps a recurrent state, as in Mamba. A model with states is called a hybrid.

A layout describes a cache for predictions: its block size, its number of blocks and its rules. The
retention interval is the number of tokens between the places at which a window or a state is
cached. "Loose checkpoints" are the rules by which vLLM caches a hybrid's states from 0.36 on.
"""

import math
import re
from collections import Counter
from typing import Any

from rig.cache.layout import Layout
from rig.cache.shape import STATE_ALIGNMENT, Shape
from rig.core.checklist import Caution
from rig.core.errors import BadInput
from rig.core.grammar import counted
from rig.core.hub import known_config
from rig.measure.cards.quantization import stores_8_bit_cache
from rig.settings.speculation import speculation_in
from rig.settings.study import Study
from rig.settings.vllm_flags import flag

GIB = 2**30
GUESSED_STATE_BLOCK = 512  # This many tokens make a block if the size of a state is unknown.
WINDOW_BLOCK = 64  # This is vLLM's block size, in tokens, for a model with a sliding window.
MIN_BLOCKS = 2
LOOSE_CHECKPOINTS_SINCE = 36  # This is the minor version of vLLM 0.36.
SUFFIX_POWERS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}
RETENTION = "--prefix-cache-retention-interval"
BATCHED = "--max-num-batched-tokens"
DTYPES = ("--kv-cache-dtype", "--dtype")
NOT_MODELLED = (
    "--prefix-match-unit",
    "--kv-transfer-config",
    "--watermark",
    "--data-parallel-size",
    "-dp",
    "--long-prefill-token-threshold",
    "--scheduling-policy",
    "--no-enable-chunked-prefill",
    "--disable-hybrid-kv-cache-manager",
    "--mamba-cache-mode",
)


def has_8_bit_cache(args: list[str], config: dict[str, Any]) -> bool:
    """Tell whether the KV cache takes one byte a value, which changes how many tokens fit."""
    dtype = flag(args, "--kv-cache-dtype") or "auto"
    return stores_8_bit_cache(config) if dtype == "auto" else dtype.startswith(("fp8", "int8"))


def cards_in(args: list[str]) -> int:
    """Return over how many cards these arguments divide each layer."""
    return number(args, "--tensor-parallel-size", "-tp") or 1


def shape_for(study: Study, config: dict[str, Any]) -> Shape:
    """Return the model's cache shape, at the precision that the study gives its KV cache."""
    args = study.engine.args
    if has_8_bit_cache(args, config):
        return Shape(config, value_bytes=1)
    dtype = flag(args, "--dtype") or study.engine.dtype
    if dtype in ("float32", "float"):
        return Shape(config, value_bytes=4)
    return Shape(config, value_bytes=2)


def layout_for(study: Study, config: dict[str, Any], known: Layout | None = None) -> Layout:
    """Return the layout of the study's cache.

    What the study does not say comes from the `known` layout of a server, or is assumed.
    """
    engine = study.engine
    args = engine.args
    shape = shape_for(study, config)
    block_size = _block_size(study, shape, known)
    loose_checkpoints = "state" in shape.groups and _is_0_36_or_later(engine.version, known)
    known = known or Layout(block_size)
    speculation = speculation_in(args)
    offload_bytes = number(args, "--kv-offloading-size", unit=GIB)

    block_bytes = shape.block_bytes(block_size)
    sets_dtype = engine.dtype != "auto" or flag(args, *DTYPES) is not None
    if known.block_bytes and not sets_dtype:
        block_bytes = known.block_bytes * block_size // known.block_size
    retention = _retention(args, known.retention, block_size, loose_checkpoints)

    memory_bytes = number(args, "--kv-cache-memory-bytes")
    if engine.blocks:
        blocks: int | None = engine.blocks
    elif memory_bytes:
        blocks = _blocks_in(memory_bytes, block_bytes)
    elif known.blocks is not None:
        blocks = known.blocks * known.block_size // block_size
    else:
        blocks = None

    batched_tokens = number(args, BATCHED) or known.batched_tokens
    max_requests = number(args, "--max-num-seqs") or known.seqs
    offload_blocks = known.offload_blocks
    if offload_bytes is not None:
        offload_blocks = _blocks_in(offload_bytes, block_bytes)
    return Layout(
        block_size=block_size,
        blocks=blocks,
        groups=shape.groups,
        window=shape.window if "window" in shape.groups else 0,
        retention=retention,
        batched_tokens=batched_tokens,
        seqs=max_requests,
        offload_blocks=offload_blocks,
        block_bytes=block_bytes,
        caching=engine.prefix_caching and flag(args, "--no-enable-prefix-caching") is None,
        loose_checkpoints=loose_checkpoints,
        looks_ahead=speculation.has_drafting_model if speculation else known.looks_ahead,
    )


def context_for(study: Study) -> int | None:
    """Return the longest context that the study's server would take, or None if any will do.

    The model's own limit holds where the prediction is for a card. Without one, the model may only
    stand in for its tokenizer.
    """
    args = study.engine.args
    if study.engine.max_context:
        return study.engine.max_context
    if flag(args, "--max-model-len") not in (None, "auto", "-1"):
        return number(args, "--max-model-len")
    if not (study.card or study.profile) or flag(args, "--hf-overrides"):
        return None
    config = known_config(study.model, study.revision) or {}
    positions = config.get("max_position_embeddings") or config.get("n_positions")
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if rope.get("rope_type", rope.get("type")) == "yarn" and rope.get("factor") and positions:
        stretched = rope.get("original_max_position_embeddings", positions) * rope["factor"]
        return int(max(positions, stretched))
    return int(positions) if positions else None


def _blocks_in(size_bytes: int, block_bytes: int) -> int:
    """Return how many blocks this much memory holds, and at least `MIN_BLOCKS` if there is any."""
    if not size_bytes:
        return 0
    if not block_bytes:
        raise BadInput("the model's config.json gives no size of a block. Use --blocks.")
    return max(MIN_BLOCKS, int(size_bytes // block_bytes))


def _retention(
    args: list[str], default: int | None, block_size: int, loose_checkpoints: bool
) -> int | None:
    """Return the retention interval in tokens, and refuse one that vLLM would refuse."""
    given = flag(args, RETENTION)
    if given is None:
        retention = default
    elif given == "None":
        retention = None
    else:
        retention = number(args, RETENTION)
    if retention and retention % block_size:
        raise BadInput(
            f"engine.args: {RETENTION} must be a multiple of the block size, {block_size}."
        )
    if retention and loose_checkpoints:
        raise BadInput(
            f"engine.args: for a hybrid model, vLLM takes only 0 or None as {RETENTION} from 0.36 "
            "on. For an older one, add --set engine.version=0.35.0."
        )
    return retention


def _is_0_36_or_later(version: str | None, known: Layout | None) -> bool:
    """Tell whether vLLM has the rules of 0.36. Without a version, a known layout tells."""
    if version is None and known:
        return known.loose_checkpoints
    release = re.match(r"0\.(\d\d)\b", version or "")
    # A build from source may call itself 0.1.dev, and is taken for a new one.
    return not release or int(release[1]) >= LOOSE_CHECKPOINTS_SINCE


def describe_layout(layout: Layout, scheduled: bool) -> str:
    """Return a sentence that says which cache a prediction assumes.

    `scheduled` says that the scheduler is simulated, so that the limits of its steps matter.
    """
    if rules := layout.hosted:
        if rules.breakpoints:
            places = f"at the ends of the messages {', '.join(map(str, rules.breakpoints))}"
        else:
            places = f"every {rules.step_tokens} tokens"
        return (
            f"Assumed: a hosted cache that stores prompts of {rules.min_tokens:,} tokens or more, "
            f"{places}, and forgets them after {rules.expiry_s:g} s without use."
        )
    parts = [_describe_layers(layout)]
    if layout.caching:
        parts.append(f"blocks of {counted(layout.block_size, 'tokens')}")
    else:
        parts.append("no prefix caching")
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
    if layout.block_size == 1:  # This is the embedded engine's block size, which no vLLM has.
        return f"Assumed: {', '.join(parts)}."
    has_older_rules = "state" in layout.groups and not layout.loose_checkpoints
    version = "0.35.0" if has_older_rules else "0.36.0"
    return f"Assumed, as in vLLM {version}: {', '.join(parts)}."


def _describe_layers(layout: Layout) -> str:
    """Name the kinds of layers that the cache holds, for the note on what is assumed."""
    if layout.plain:
        return "full attention"
    kinds = {"full": "full attention", "window": f"a window of {layout.window}", "state": "a state"}
    groups = [f"{count} with {kinds[kind]}" for kind, count in Counter(layout.groups).items()]
    return f"groups of layers ({', '.join(groups)})"


def check_modelled(study: Study, config: dict[str, Any]) -> str | None:
    """Return a caution about what a prediction of this study cannot know or leaves out, if any."""
    shape = Shape(config)
    args = study.engine.args
    cautions = []
    dashed_args = [arg.replace("_", "-") for arg in args]
    given = [name for name in NOT_MODELLED if any(arg.startswith(name) for arg in dashed_args)]
    if given:
        cautions.append(
            f"The prediction does not model {', '.join(given)}, so its hits may be wrong."
        )
    speculation = speculation_in(args)
    is_older = not _is_0_36_or_later(study.engine.version, None)
    if speculation and speculation.has_drafting_model and is_older:
        cautions.append(
            "Speculation is modelled as in vLLM 0.36. An older one may drop each hit's last block."
        )
    if "fp4" in (flag(args, "--kv-cache-dtype") or ""):
        cautions.append("A 4-bit cache is sized as a 16-bit one. Give its true size with --blocks.")
    cards = flag(args, "--tensor-parallel-size", "-tp", "--pipeline-parallel-size", "-pp")
    if cards not in (None, "1") and flag(args, "--kv-cache-memory-bytes"):
        cautions.append(
            "The cache's bytes are taken as those of all cards together, and not of each."
        )
    block_size_is_known = study.engine.url or "block_size" in study.engine.model_fields_set
    if "state" in shape.groups and not shape.least_block_size() and not block_size_is_known:
        cautions.append(
            "The size of this model's state is unknown, so its block size is a guess. Give the "
            "one in vLLM's log with --block-size, or a running server with --url."
        )
    if "chunked_attention" in shape.layer_types:
        cautions.append("Layers with chunked attention are taken for sliding windows.")
    if not cautions or study.engine.hosted:
        return None
    return Caution(" ".join(cautions))


def _block_size(study: Study, shape: Shape, known: Layout | None) -> int:
    """Return the tokens of a block: the study's own figure, a known server's, or vLLM's choice."""
    engine = study.engine
    asked = number(engine.args, "--block-size")
    if "block_size" in engine.model_fields_set:
        return engine.block_size * shape.widening
    if known and not asked:
        return known.block_size
    if "state" in shape.groups:
        return _hybrid_block_size(shape, cards_in(engine.args), asked)
    if asked:
        return asked * shape.widening
    return WINDOW_BLOCK * shape.widening if "window" in shape.groups else engine.block_size


def _hybrid_block_size(shape: Shape, cards: int, asked: int | None) -> int:
    """Return the size that was asked for, raised if need be until a block holds one state."""
    least = shape.least_block_size(cards) or GUESSED_STATE_BLOCK
    if asked and asked >= least:
        return asked
    multiple_of = math.lcm(asked or 1, STATE_ALIGNMENT)
    return math.ceil(least / multiple_of) * multiple_of


def number(args: list[str], name: str, *others: str, unit: int = 1) -> int | None:
    """Return a flag's number times `unit`, or None without the flag. `others` are its aliases.

    vLLM reads 2k as 2,000 and 2K as 2,048.
    """
    text = flag(args, name, *others)
    if text is None:
        return None
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([kmgtKMGT]?)", text)
    if not match:
        raise BadInput(f"engine.args: {name} needs a number, not '{text}'.")
    digits, suffix = match.groups()
    base = 1024 if suffix.isupper() else 1000
    return int(float(digits) * unit * base ** SUFFIX_POWERS[suffix.lower()])
