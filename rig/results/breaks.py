"""Splits each call's uncached tokens by cause, where the rig has the model's tokenizer."""

import json
import re
from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rig.cache.layout import Layout
from rig.cache.unbounded import PrefixTree, unbounded
from rig.core.arrays import Ids, common_prefix
from rig.core.messages import Exchange, Message, same_start
from rig.record.schema import Call
from rig.results.changes import POLICY, SYSTEM, TOOLS
from rig.results.losses import NEW, POLICY_CALL, ROUNDING, SALT
from rig.tokens.tokenizer import Tokenizer

NOT_KEPT = "no place to resume was kept"
TEMPLATE = "chat template"
EVICTION = "eviction or expiry"
NO_CACHING = "prefix caching is off"
TOKENS = "tokens changed"
SHOWN_TOKENS = 16
SENTINEL = "\ue000"
MARK = re.compile(f"{SENTINEL}([0-9]+){SENTINEL}")


@dataclass(frozen=True)
class Earlier:
    sent: Exchange
    prompt_tokens: int
    tokens: int
    """With its reply."""


class Explainer:
    """Takes one attempt's calls in order. `causes` adds up to their uncached tokens."""

    def __init__(self, tokenizer: Tokenizer, layout: Layout, live: bool) -> None:
        self._tokenizer = tokenizer
        self._block_size = layout.block_size
        self._rounding = ROUNDING if layout.plain and not layout.hosted else NOT_KEPT
        self._live, self._caching = live, layout.caching
        self._cache = unbounded(replace(layout, caching=True))
        self._texts = PrefixTree()
        self._earlier: list[Earlier] = []
        self._latest: dict[str, Earlier] = {}  # by conversation
        self._opening: tuple[object, Ids] | None = None
        self.causes = Counter[str]()
        self.totals = Counter[str]()

    def explain(self, sent: Exchange, call: Call) -> list[dict[str, Any]]:
        """Give the call's breaks: none, or one in the text, or a loss from the cache, or both."""
        if call.error or not call.prompt_tokens or call.cached_tokens is None:
            return []
        ids, reply = self._tokenizer.ids_of(sent)
        uncached = call.prompt_tokens - call.cached_tokens
        self.totals.update(
            prompt=call.prompt_tokens, uncached=uncached, fixed=self._fixed(sent, ids)
        )
        self.totals["unlike"] += len(ids) != call.prompt_tokens
        if call.kind == "policy":
            self.causes[POLICY_CALL] += uncached
            return []

        shared = self._texts.add(ids, reply)
        perfect = self._cache.request(ids, reply if len(reply) else ids[:1], "")  # with no loss
        previous = self._predecessor(sent, ids, shared)
        self._latest[sent.conversation] = Earlier(sent, len(ids), len(ids) + len(reply))
        self._earlier.append(self._latest[sent.conversation])

        cause, again = POLICY, 0
        if previous and shared < previous.tokens:
            again = max(0, self._old_tokens(sent, ids, previous) - shared)
            cause = self._cause(sent, ids, previous, shared) if again else cause
        # The engine's U is the whole. What it found cached beyond our figure comes off the start.
        parts, left = {}, uncached
        for name, tokens in (
            (NEW, len(ids) - shared - again),
            (cause, again),
            (self._rounding, shared - perfect),
        ):
            parts[name] = min(tokens, left)
            left -= parts[name]
        breaks = []
        if previous and parts[cause]:
            breaks.append(self._break(cause, parts[cause], sent, ids, shared, previous))
        if left:
            loss = self._loss(sent, call.cached_tokens, previous)
            parts[loss] = parts.get(loss, 0) + left
            breaks.append(self._break(loss, left, sent, ids, call.cached_tokens, None))
        self.causes += Counter(parts)
        return breaks

    def _fixed(self, sent: Exchange, ids: Ids) -> int:
        """The tokens before the first user message's text: the tools and the system prompt."""
        first = next((i for i, m in enumerate(sent.prompt or ()) if m["role"] != "system"), None)
        if not sent.prompt or first is None:
            return 0
        opening = [*sent.prompt[:first], {"role": "user", "content": SENTINEL}]
        if not self._opening or self._opening[0] != (opening, sent.tools):
            theirs = self._tokenizer.fresh().prompt_ids(opening, sent.tools)
            self._opening = (opening, sent.tools), theirs
        return common_prefix(ids, self._opening[1])

    def _ids(self, earlier: Earlier) -> Ids:
        return np.concatenate(self._tokenizer.ids_of(earlier.sent))

    def _predecessor(self, sent: Exchange, ids: Ids, shared: int) -> Earlier | None:
        """The request that this one continues. A log may interleave several conversations."""
        if sent.new is not None and sent.conversation in self._latest:
            return self._latest[sent.conversation]
        if sent.new is not None and not any(m["role"] == "assistant" for m in sent.prompt or ()):
            return None  # a sub-agent's first call
        if not sent.prompt:
            long = (e for e in reversed(self._earlier) if e.tokens >= shared >= self._block_size)
            return next((e for e in long if common_prefix(ids, self._ids(e)) == shared), None)
        spoken = [message for message in sent.prompt if message["role"] != "system"]
        replies = [message for message in spoken if message["role"] == "assistant"]
        for earlier in reversed(self._earlier):
            theirs = [m for m in earlier.sent.prompt or () if m["role"] != "system"]
            if theirs[:1] == spoken[:1] or any(reply in theirs for reply in replies[:1]):
                return earlier
        return None

    def _old_tokens(self, sent: Exchange, ids: Ids, previous: Earlier) -> int:
        """How many of the prompt's tokens come before the messages that are new in it."""
        if not sent.prompt:
            return min(len(ids), previous.tokens)
        new = sent.new if sent.conversation == previous.sent.conversation else None
        if new is None:
            roles = [message["role"] for message in sent.prompt]
            since_reply = roles[::-1].index("assistant") + 1 if "assistant" in roles else 0
            new = max(since_reply, len(roles) - len(previous.sent.prompt or ()))
        starts = self._starts(sent.prompt, sent)
        first_new = max(0, len(sent.prompt) - new)
        return starts[first_new] if first_new < len(starts) else len(ids)

    def _starts(self, messages: list[Message], sent: Exchange) -> list[int]:
        """The token at which each message starts, if need be by marking each in the text."""
        tokenizer = self._tokenizer
        if known := tokenizer.message_starts(messages, sent.tools):
            return known
        marked = [_marked(message, i) for i, message in enumerate(messages)]
        *pieces, _ = MARK.split(tokenizer.template.render(marked, sent.tools))
        found: dict[int, int] = {}
        tokens, carried = 0, ""
        for piece, number in zip(pieces[::2], pieces[1::2], strict=True):
            cut = piece.rfind(tokenizer.marker) if tokenizer.marker else -1
            cut = len(piece) if cut < 0 else cut  # a message begins with its header
            tokens += len(tokenizer.encode(carried + piece[:cut]))
            carried = piece[cut:]
            found.setdefault(int(number), tokens)
        starts: list[int] = []
        for i in reversed(range(len(messages))):  # one that the template omits takes no room
            starts.append(min(found.get(i, tokens), starts[-1] if starts else tokens))
        return starts[::-1]

    def _message_at(self, sent: Exchange, position: int) -> int | None:
        if not sent.prompt:
            return None
        return min(
            max(0, bisect_right(self._starts(sent.prompt, sent), position) - 1),
            len(sent.prompt) - 1,
        )

    def _cause(self, sent: Exchange, ids: Ids, previous: Earlier, shared: int) -> str:
        if not sent.prompt:
            return TOKENS
        before = [*(previous.sent.prompt or ()), *filter(None, [previous.sent.reply])]
        edited = same_start(sent.prompt, before)
        if json.dumps(sent.tools) != json.dumps(previous.sent.tools):
            with_old_tools = self._tokenizer.prompt_ids(sent.prompt, previous.sent.tools)
            if common_prefix(with_old_tools, self._ids(previous)) > shared:
                return TOOLS
        if edited == min(len(sent.prompt), len(before)) or edited > (
            self._message_at(sent, shared) or 0
        ):
            return TEMPLATE
        return (
            SYSTEM if sent.prompt[edited]["role"] == before[edited]["role"] == "system" else POLICY
        )

    def _loss(self, sent: Exchange, cached: int, previous: Earlier | None) -> str:
        """Why text that had not changed was computed again."""
        if not self._caching:
            return NO_CACHING
        if previous and previous.sent.salt != sent.salt:
            return SALT if sent.new is None else EVICTION
        # A live model's own tokens need not be those that the template makes of its reply.
        if previous and self._live and cached + self._block_size > previous.prompt_tokens:
            return TEMPLATE
        return EVICTION

    def _break(
        self, cause: str, tokens: int, sent: Exchange, ids: Ids, at: int, previous: Earlier | None
    ) -> dict[str, Any]:
        def text(some: Ids) -> str:
            return self._tokenizer.decode(some.tolist()) if sent.prompt else str(some.tolist())

        index = self._message_at(sent, at)
        return {
            "cause": cause,
            "tokens": tokens,
            "position": at,
            "message": index,
            "role": sent.prompt[index]["role"] if sent.prompt and index is not None else None,
            "before": text(ids[max(0, at - SHOWN_TOKENS) : at]),
            "after": text(ids[at : at + SHOWN_TOKENS]),
            "was": text(self._ids(previous)[at : at + SHOWN_TOKENS]) if previous else None,
        }


def _marked(message: Message, index: int) -> Message:
    """A template may omit the text beside a tool call, so the call's name is marked too."""
    mark = f"{SENTINEL}{index}{SENTINEL}"
    marked = {**message, "content": mark + message["content"].replace(SENTINEL, "?")}
    if calls := message.get("tool_calls"):
        function = {**calls[0]["function"], "name": mark + calls[0]["function"]["name"]}
        marked["tool_calls"] = [{**calls[0], "function": function}, *calls[1:]]
        marked["content"] = message["content"] and marked["content"]
    return marked
