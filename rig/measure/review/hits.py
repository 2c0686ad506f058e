"""Holds an attempt's hits against the model of the cache."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from rig.cache.layout import Layout
from rig.cache.unbounded import UnboundedCache, unbounded
from rig.core.arrays import Ids, common_prefix
from rig.core.errors import Disturbed
from rig.core.ids import ID_LENGTH
from rig.core.messages import Exchange
from rig.record.schema import Call
from rig.tokens.tokenizer import Tokenizer

TEMPLATE_SLACK = 16  # the opening of a live reply may be rendered otherwise once it is history


@dataclass(frozen=True)
class _Sent:
    prompt: Ids
    reply: Ids
    salt: str
    counted: int
    """The prompt's tokens as the engine counted them."""
    cached: int


class Hits:
    """Those of the calls that the engine answered."""

    def __init__(
        self,
        exchanges: Sequence[Exchange],
        calls: Sequence[Call],
        tokenizer: Tokenizer,
        layout: Layout,
    ) -> None:
        self._layout = layout
        self._live = any(call.source == "measured" for call in calls)
        self._tokenizer = tokenizer
        self._answered = [pair for pair in zip(exchanges, calls, strict=False) if not pair[1].error]

    def _requests(self) -> Iterator[_Sent]:
        for sent, call in self._answered:
            prompt, reply = self._tokenizer.ids_of(sent)
            counts = call.prompt_tokens or 0, call.cached_tokens or 0
            yield _Sent(prompt, reply if len(reply) else prompt[:1], sent.salt, *counts)

    @cached_property
    def _sent(self) -> list[_Sent]:
        return list(self._requests())

    def when_alone(self) -> dict[str, Any]:
        cache, cold, best = unbounded(self._layout), [], 0
        for sent in self._requests():
            # A salt is an id, which changes when a call loses its cache on purpose, and then any
            # salt of a request log's own. Without the id, nothing is lost.
            hit = cache.request(sent.prompt, sent.reply, sent.salt[ID_LENGTH:])
            cold.append(hit * sent.counted // len(sent.prompt))
            best += max(cold[-1], sent.cached)  # it may have hit more, on another attempt's text
        return {"cold_hits": cold, "hits_when_alone": best}

    def missed(self, slack: int) -> dict[str, Any]:
        """A call may fall short by `slack` tokens, where the model of the cache is not exact."""
        cache, missed, got = unbounded(self._layout), 0, []
        for number, sent in enumerate(self._sent):
            # A live model's own tokens need not be those that the template makes of its reply.
            hit = cache.request(
                sent.prompt, sent.reply[:1] if self._live else sent.reply, sent.salt
            )
            if sent.counted != len(sent.prompt):
                hit = self._in_their_tokens(hit, sent, self._sent[:number])
            if hit - sent.cached > slack + self._live * (TEMPLATE_SLACK + self._layout.block_size):
                missed += hit - sent.cached
                got.append(sent.cached)
        pattern = "partial" if len(set(got)) > 1 or len(got) < 3 else "stuck"
        pattern = pattern if any(got) else "emptied"
        return {"missed_hits": missed, "miss_pattern": pattern if missed else None}

    def _in_their_tokens(self, hit: int, sent: _Sent, earlier: Sequence[_Sent]) -> int:
        """The server's template is not ours. A whole prompt that this extends should still hit."""
        size = self._layout.block_size
        extended = (
            old.counted
            for old in earlier
            if len(old.prompt) // size * size <= hit + TEMPLATE_SLACK
            and common_prefix(old.prompt, sent.prompt) >= len(old.prompt) - TEMPLATE_SLACK
        )
        return max(extended, default=0) // size * size if hit else 0

    def refuse_surplus(self) -> None:
        """An attempt that started cold can only hit text that it has sent before."""
        cache = UnboundedCache(1)
        for number, sent in enumerate(self._sent[:1] if self._live else self._sent, 1):
            if sent.cached > (most := cache.request(sent.prompt, sent.reply, sent.salt)) + 1:
                raise Disturbed(
                    f"the engine's cached count is impossible: call {number} hit {sent.cached} "
                    f"tokens, and only {most} had been sent before. Its cache did not start cold, "
                    "or it counts wrongly"
                )
