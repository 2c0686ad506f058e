"""What the record says about the machine, and the checks of it that need no engine."""

import json
import os
import platform
import re
import shutil
import tempfile
from collections.abc import Sequence
from importlib.metadata import PackageNotFoundError, distributions, version
from pathlib import Path
from typing import Any

import psutil

from rig.core.checklist import Caution, Checklist
from rig.core.errors import BadInput, RigError
from rig.core.files import BUNDLED
from rig.core.hub import model_config, weight_bytes
from rig.core.process import run_command
from rig.measure.cards.layouts import shape_for
from rig.measure.engines.vllm_process import Installation
from rig.measure.meters.nvml import Card, find_cards
from rig.settings.study import Study
from rig.settings.vllm_flags import flag

PACKAGES = ["prefix-rig", "mini-swe-agent", "transformers", "tokenizers", "nvidia-ml-py"]
PACKAGES += ["swebench", "sentence-transformers"]
GIB = 2**30
MIN_DISK_GIB = 0.5
AMPLE_DISK_GIB = 10
HOPPER = 9  # its compute capability
# The GiB that must be free: weights, the KV cache of one whole context, and room to compute.
BUNDLED_STUDIES = [
    (42, "paper, paper-48gb, paper-localization and gpu-24gb"),
    (40, "paper, paper-48gb and gpu-24gb"),
    (22, "paper-24gb and gpu-24gb"),
    (0, "demo"),
]


def describe_host() -> dict[str, Any]:
    return {
        "host": platform.node(),
        "platform": platform.platform(),
        "cpus": psutil.cpu_count(),
        "memory_bytes": psutil.virtual_memory().total,
        "python": platform.python_version(),
        "rig_commit": _commit(),
        "packages": {name: _version(name) for name in PACKAGES},
    }


def _commit() -> str | None:
    """Of a clone, with "-dirty" if it was edited, or of an installation from a git URL."""
    if (BUNDLED / ".git").exists():
        described = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        found = run_command(described, 10, cwd=BUNDLED)
        return None if found.exit_status else found.output.strip()
    texts = (found.read_text("direct_url.json") for found in distributions(name="prefix-rig"))
    origin = json.loads(next(filter(None, texts), "{}"))
    commit: str | None = origin.get("vcs_info", {}).get("commit_id")
    return commit


def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:  # an extra, or a clone that was not installed
        return None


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


def check_card(study: Study, cards: Sequence[Card], checks: Checklist) -> None:
    """Whether an engine that the rig starts can run on these cards. No weight is downloaded."""
    engine = study.engine
    if engine.url or engine.device == "cpu" or not cards:
        return
    if engine.kind == "vllm":
        if (installed := Installation(engine.program)).cuda is None:
            return
        checks.do("driver", lambda: check_driver(cards[0], installed))
        checks.do("compiler", lambda: check_compiler(installed))
        checks.do("kernels", lambda: check_kernels(study, cards, installed))
    checks.do("GPU memory", lambda: check_memory(study, cards))


def check_driver(card: Card, installed: Installation) -> str | None:
    has, needs = card.newest_cuda(), installed.cuda
    if not has or not needs or os.environ.get("VLLM_ENABLE_CUDA_COMPATIBILITY") == "1":
        return None
    if has < needs:
        raise BadInput(
            f"vLLM is built for CUDA {needs}, and the NVIDIA driver runs CUDA {has} at most. "
            "Upgrade the driver: CUDA 13 needs version 580 or later."
        )
    return f"it runs CUDA {has}, and vLLM needs {needs}"


def check_compiler(installed: Installation) -> str:
    """Triton builds a small C module for vLLM's Python whenever it first starts."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if not compiler or not shutil.which(compiler):
        raise BadInput(
            "vLLM's Triton needs a C compiler, and there is none. Install one, as with sudo apt "
            "install build-essential, or name it in the variable CC."
        )
    headers = installed.python_headers
    argv = [compiler, f"-I{headers}", "-include", "Python.h", "-fsyntax-only", "-xc", os.devnull]
    if (compiled := run_command(argv, 60)).exit_status:
        cause = next((line for line in compiled.output.splitlines() if "error" in line), "")
        raise BadInput(
            f"vLLM's Triton needs Python.h, and {compiler} cannot compile it from {headers}. "
            f"Install Python's headers, as with sudo apt install python3-dev. {cause}".strip()
        )
    return f"{compiler} compiles Python.h, as Triton needs"


def check_kernels(study: Study, cards: Sequence[Card], installed: Installation) -> str | None:
    """With an 8-bit KV cache, vLLM takes FlashInfer on every card but a Hopper."""
    args = study.engine.args
    backend = (flag(args, "--attention-backend") or "").upper()
    fp8 = (flag(args, "--kv-cache-dtype") or "").startswith("fp8")
    by_default = fp8 and any((card.compute_capability() or (0,))[0] != HOPPER for card in cards)
    if not ("FLASHINFER" in backend if backend else by_default):
        return None
    if not installed.has_flashinfer_kernels:
        raise BadInput(
            "with these arguments on this card, vLLM needs FlashInfer's kernels. They are not "
            "installed, and there is no nvcc to build them. Run: vllm download-kernels"
        )
    return "FlashInfer's are installed, or nvcc can build them"


def check_memory(study: Study, cards: Sequence[Card]) -> str | None:
    """A lower bound on the need, against all that could be used: a failure is certain."""
    engine, free = study.engine, [card.free_bytes() for card in cards]
    if None in free:
        return None
    try:
        weights, _ = weight_bytes(study.model, study.revision)
        shape = shape_for(study, model_config(study.model, study.revision))
    except RigError as error:
        return f"not checked: {error}"
    if not weights:
        return "not checked, since the model has no safetensors files"
    kv = shape.full_attention_bytes * (engine.max_context or 0)
    room, arguments = sum(filter(None, free)), " ".join(engine.args)
    text = f"weights {weights / GIB:.1f} GiB + KV cache {kv / GIB:.1f} GiB, {room / GIB:.1f} free"
    if weights + kv > room and not re.search("cpu.offload|quantization", arguments):
        raise BadInput(
            f"the model does not fit: {text}. Close other programs on the GPU, lower "
            "engine.max_context, add --kv-cache-dtype fp8 to engine.args, or take a smaller "
            f"model. {studies_that_fit(cards)}"
        )
    return text


def studies_that_fit(cards: Sequence[Card]) -> str:
    free = max(card.free_bytes() or 0 for card in cards) / GIB
    names = next(names for least, names in BUNDLED_STUDIES if free >= least)
    return f"With {free:.1f} GiB free on one card, these bundled studies fit: {names}."
