"""The engine of `rig predict`: a cache without a model."""

from pathlib import Path

from rig.cache.full_attention import BoundedCache, UnboundedCache
from rig.core.arrays import Ids
from rig.core.clock import NoClock
from rig.engines.base import ContextOverflow, Engine, EngineFacts, Reply
from rig.study.settings import Study
from rig.tokens.tokenizer import Tokenizer


class SimulatedEngine(Engine):
    clock = NoClock()
    takes = {"engine.url", "agent.force_tool_call", "agent.sampling", "protocol.concurrency"}
    takes |= {"engine.block_size", "engine.blocks"}

    def __init__(self, study: Study, tokenizer: Tokenizer, log: Path) -> None:
        super().__init__(study, tokenizer, log)
        self._settings = settings = study.engine
        self._max_context = settings.max_context or 2**31
        self.reset()

    def start(self) -> EngineFacts:
        size, blocks = self._settings.block_size, self._settings.blocks
        name = f"a model of vLLM's cache ({blocks or 'unlimited'} blocks of {size} tokens)"
        return EngineFacts(self._max_context, size, {"engine": name, "block_size": size})

    def reset(self) -> bool:
        size, blocks = self._settings.block_size, self._settings.blocks
        self._cache = BoundedCache(size, blocks) if blocks else UnboundedCache(size)
        return True

    def extend(self, prompt: Ids, reply: Ids, salt: str) -> Reply:
        settings, tokens = self._settings, len(prompt) + len(reply)
        if tokens > self._max_context:
            raise ContextOverflow(f"{len(prompt)} tokens, in a context of {self._max_context}")
        # vLLM would not start with a context larger than its cache, so this is an overflow too.
        if settings.blocks and tokens - 1 > (settings.blocks - 1) * settings.block_size:
            raise ContextOverflow(f"{tokens} tokens, in a cache of {settings.blocks} blocks")
        cached = self._cache.request(prompt, reply, salt) if settings.prefix_caching else 0
        return Reply(len(prompt), cached, len(reply), None, None)


ENGINE = SimulatedEngine
