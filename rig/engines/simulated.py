"""The engine of `rig predict`: a cache without a model."""

from rig.engines.base import ContextOverflow, EngineFacts, Reply
from rig.engines.cache_model import BoundedCache, UnboundedCache
from rig.errors import BadInput
from rig.policies.history import Message, Tools
from rig.study import EngineSettings
from rig.tokens.tokenizer import Ids


class SimulatedEngine:
    writes_the_reply = True

    def __init__(self, settings: EngineSettings) -> None:
        self._settings = settings
        self._max_context = settings.max_context or 2**31
        self.reset()

    def start(self) -> EngineFacts:
        size, blocks = self._settings.block_size, self._settings.blocks
        name = f"a model of vLLM's cache ({blocks or 'unlimited'} blocks of {size} tokens)"
        return EngineFacts(self._max_context, size, {"engine": name, "block_size": size})

    def stop(self) -> None:
        pass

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

    def chat(
        self, messages: list[Message], tools: Tools, max_tokens: int, salt: str, prose: bool = False
    ) -> Reply:
        raise BadInput("the simulated engine has no model. It is for rig predict.")

    def traffic(self) -> None:
        return None

    def prompt_text(self, messages: list[Message], tools: Tools) -> None:
        return None
