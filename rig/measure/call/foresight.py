"""What stands behind `history.cache` where the rig has the model's tokenizer."""

from collections import deque
from functools import cached_property

from rig.cache.layout import Layout
from rig.cache.scheduler import Scheduler
from rig.cache.unbounded import HostedCache, UnboundedCache, unbounded
from rig.core.messages import Exchange, Message, TokenPrices, Tools
from rig.policies.foresight import Outlook
from rig.tokens.tokenizer import Tokenizer


class TokenForesight:
    """The engine's rules, in a cache that only this conversation uses."""

    def __init__(self, tokenizer: Tokenizer, layout: Layout, prices: TokenPrices) -> None:
        self._tokenizer, self._layout, self._prices = tokenizer, layout, prices
        self._waiting = deque[tuple[Exchange, float]]()
        hosted = layout.hosted
        self.block_size = (
            hosted.step_tokens if hosted and not hosted.breakpoints else layout.block_size
        )

    @cached_property
    def _cache(self) -> UnboundedCache | Scheduler | HostedCache:
        return unbounded(self._layout)

    def went(
        self, prompt: list[Message], tools: Tools, reply: Message | None, ago_s: float
    ) -> None:
        """Nothing is worked out until a policy asks."""
        self._waiting.append((Exchange(prompt, tools, reply), ago_s))

    def outlook(self, messages: list[Message], tools: Tools) -> Outlook:
        cache = self._cache
        while self._waiting:
            sent, ago_s = self._waiting.popleft()
            prompt, reply = self._tokenizer.ids_of(sent)
            cache.request(prompt, reply if len(reply) else prompt[:1], "")
            if isinstance(cache, HostedCache):
                cache.now_s += ago_s
        ids = self._tokenizer.prompt_ids(messages, tools)
        hit = cache.would_hit(ids, "")
        written = cache.written(ids, hit) if isinstance(cache, HostedCache) else len(ids) - hit
        return Outlook(len(ids), hit, written, self._prices)
