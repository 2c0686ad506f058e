"""Engines: what answers a prompt, and says how much of it came from the cache."""

from pathlib import Path

from rig.engines.base import Engine
from rig.errors import missing_extra
from rig.study import Study
from rig.tokens.tokenizer import Tokenizer


def make_engine(study: Study, tokenizer: Tokenizer, log: Path) -> Engine:
    """The study's engine, not yet started. One that the rig launches writes its output to `log`."""
    if study.engine.kind == "simulated":
        from rig.engines.simulated import SimulatedEngine

        return SimulatedEngine(study.engine)
    if study.engine.kind == "vllm":
        from rig.engines.vllm import VllmEngine

        return VllmEngine(study, tokenizer, log)
    if study.engine.kind == "sglang":
        from rig.engines.sglang import SglangEngine

        return SglangEngine(study, tokenizer)
    if study.engine.kind == "openai":
        from rig.engines.openai import OpenAIEngine

        return OpenAIEngine(study, tokenizer)
    try:
        from rig.engines.embedded import EmbeddedEngine
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise missing_extra("the embedded engine", "embedded") from None
    return EmbeddedEngine(study, tokenizer)
