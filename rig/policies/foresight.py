"""`history.cache`: what a prompt would hit and cost, before a policy sends it."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from rig.cache.provider import Prompt, ProviderCache, Size
from rig.core.messages import Message, TokenPrices, Tools, rough_tokens
from rig.wire.providers import Rules


class Outlook(NamedTuple):
    tokens: int
    cached: int
    written: int
    prices: TokenPrices

    @property
    def cost(self) -> float:
        plain, read, write = self.prices
        rest = self.tokens - self.cached - self.written
        return read * self.cached + write * self.written + plain * rest

    @property
    def ratio(self) -> float:
        """The price of reading the cache over that of writing to it."""
        return min(1, self.prices.read / self.prices.write) if self.prices.write else 1


class Foresight(Protocol):
    """A model of the cache that has seen a conversation's calls, and nothing of other users."""

    @property
    def block_size(self) -> int: ...

    def outlook(self, messages: list[Message], tools: Tools) -> Outlook: ...

    def went(
        self, prompt: list[Message], tools: Tools, reply: Message | None, ago_s: float
    ) -> None:
        """Tell it of the last call."""


class Cache:
    """The cache that this call will meet.

    Attributes:
        block_size: the tokens by which a hit grows. It is 1 for a cache with breakpoints.
    """

    def __init__(self, block_size: int, outlook: Callable[[list[Message]], Outlook]) -> None:
        self.block_size, self.outlook = block_size, outlook

    def cached(self, messages: list[Message]) -> int:
        """The tokens that would hit, if these messages were sent now."""
        return self.outlook(messages).cached

    def cost(self, messages: list[Message]) -> float:
        """What their input would cost, in the unit of the prices."""
        return self.outlook(messages).cost


class ProviderForesight:
    """For a cache whose tokenizer is not to be had. Its host keeps `rules` and `prices` current."""

    def __init__(self, size: Size = rough_tokens) -> None:
        self.rules, self.prices = Rules(), TokenPrices()
        self._size, self._cache, self._last, self._now_s = size, ProviderCache(), Prompt(), 0.0

    @property
    def block_size(self) -> int:
        return self.rules.step_tokens

    def outlook(self, messages: list[Message], tools: Tools) -> Outlook:
        prompt, rules = self._last.then(messages, tools, self._size), self.rules
        hit = self._cache.hit(prompt, rules, self._now_s)
        written = prompt.written(rules, hit) if rules.breakpoints else prompt.tokens - hit
        return Outlook(round(prompt.tokens), round(hit), round(written), self.prices)

    def went(
        self, prompt: list[Message], tools: Tools, reply: Message | None, ago_s: float
    ) -> None:
        kept = [*prompt, reply] if reply and self.rules.keeps_reply else prompt
        self._last = self._last.then(kept, tools, self._size)
        self._cache.store(self._last, self.rules, self._now_s)
        self._now_s += ago_s
