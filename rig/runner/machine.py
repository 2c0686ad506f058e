"""Checks of the machine that need no engine."""

import json
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rig.core.checklist import Caution
from rig.core.errors import BadInput
from rig.core.hub import local_folder
from rig.meters.nvml import Card, find_cards
from rig.study.settings import Study

GIB = 2**30
MIN_DISK_GIB = 0.5
AMPLE_DISK_GIB = 10


def check_gpus() -> str:
    cards, why_none = find_cards()
    if not cards:
        return Caution(f"Energy cannot be measured: {why_none}.")
    described = []
    for card in cards:
        sample = card.sample()
        meter = "power samples only" if sample.power_w is not None else "no energy or power reading"
        meter = "energy counter" if sample.counter_j is not None else meter
        described.append(f"{card.name} ({card.uuid}): {meter}")
    return "; ".join(described)


def check_disk(folder: Path) -> str:
    places = [next(p for p in (folder.absolute(), *folder.absolute().parents) if p.exists())]
    free, place = min(
        (shutil.disk_usage(p).free / GIB, p) for p in [*places, Path(tempfile.gettempdir())]
    )
    text = f"{free:.1f} GiB are free in {place}"
    if free < MIN_DISK_GIB:
        raise BadInput(f"only {text}. Make room, or choose other places with --out and TMPDIR.")
    return Caution(f"Only {text}, and a night can fill that.") if free < AMPLE_DISK_GIB else text


def check_memory(study: Study, cards: Sequence[Card]) -> str | None:
    """A lower bound on the need, against all that could be used: a failure is certain."""
    engine = study.engine
    free = [card.free_bytes() for card in cards]
    if engine.url or engine.device == "cpu" or not free or None in free:
        return None
    folder = local_folder(study.model, study.revision)
    sizes = [file.stat().st_size for file in folder.glob("model*.safetensors")] if folder else []
    if not folder or not sizes:
        return "not checked, since the weights are not here (rig prepare fetches them)"
    arguments = " ".join(engine.args)
    per_token = kv_bytes_per_token(json.loads((folder / "config.json").read_bytes()))
    kv = per_token * (engine.max_context or 0) // (2 if "fp8" in arguments else 1)
    room = sum(filter(None, free))
    text = (
        f"weights {sum(sizes) / GIB:.1f} GiB + KV cache {kv / GIB:.1f} GiB, {room / GIB:.1f} free"
    )
    if sum(sizes) + kv > room and "offload" not in arguments and "quantization" not in arguments:
        raise BadInput(
            f"the model does not fit: {text}. Close other programs on the GPU, lower "
            "engine.max_context, add --kv-cache-dtype fp8 to engine.args, or take a smaller model."
        )
    return text


def kv_bytes_per_token(config: dict[str, Any]) -> int:
    """Of the full-attention layers, in 16 bits; 0 for a layout that this does not know."""
    config = config.get("text_config", config)
    if "kv_lora_rank" in config or not (heads := config.get("num_attention_heads")):
        return 0
    kinds = config.get("layer_types") or ["full_attention"] * config.get("num_hidden_layers", 0)
    size = config.get("head_dim") or config.get("hidden_size", 0) // heads
    return int(kinds.count("full_attention") * config.get("num_key_value_heads", heads) * size * 4)
