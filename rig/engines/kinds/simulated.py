"""The engine of `rig predict`: a cache without a model."""

from pathlib import Path

from rig.cache.scheduler import Scheduler
from rig.cache.unbounded import unbounded
from rig.core.arrays import Ids
from rig.core.clock import NoClock
from rig.engines.base import ContextOverflow, Engine, EngineFacts, Reply
from rig.engines.layouts import layout_for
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
        self._layout = layout_for(study, tokenizer.model_config)
        self.reset()

    def start(self) -> EngineFacts:
        size, blocks = self._layout.block_size, self._layout.blocks
        name = f"a model of vLLM's cache ({blocks or 'unlimited'} blocks of {size} tokens)"
        return EngineFacts(
            self._max_context, size, {"engine": name, "block_size": size}, layout=self._layout
        )

    def reset(self) -> bool:
        self._cache = Scheduler(self._layout) if self._layout.blocks else unbounded(self._layout)
        return True

    def extend(self, prompt: Ids, reply: Ids, salt: str) -> Reply:
        settings, tokens = self._settings, len(prompt) + len(reply)
        if tokens > self._max_context:
            raise ContextOverflow(f"{len(prompt)} tokens, in a context of {self._max_context}")
        # vLLM would not start with a context larger than its cache, so this is an overflow too.
        if self._layout.blocks and self._layout.blocks_for(tokens - 1) >= self._layout.blocks:
            raise ContextOverflow(f"{tokens} tokens, in a cache of {settings.blocks} blocks")
        cached = self._cache.request(prompt, reply, salt) if settings.prefix_caching else 0
        return Reply(len(prompt), cached, len(reply), None, None)


ENGINE = SimulatedEngine
