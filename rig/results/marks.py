"""Marks the calls at which the prefix broke, from the record alone and without a tokenizer.

`rig explain` goes further: it tokenizes the prompts, and splits the uncached tokens by cause.
"""

from collections.abc import Sequence
from typing import Literal

from rig.core.messages import MAIN
from rig.record.schema import Attempt, Call, Manifest

Mark = Literal["edit", "eviction", "miss"]

TEMPLATE_TOKENS = 16  # the opening of a reply may be rendered otherwise once it is history
# Where the server does not tell its block size, allow for the coarse rules of providers' caches.
PROVIDER_STEP_TOKENS, PROVIDER_LEAST_TOKENS = 128, 1024


def turns(calls: Sequence[Call]) -> set[int]:
    """The numbers of the answered calls that carry a conversation on.

    A policy's own call beside the agent's does not. Those of a sub-agent that it started do.
    """
    with_agent = {MAIN} | {call.conversation for call in calls if call.kind == "agent"}
    return {
        call.call
        for call in calls
        if not call.error and (call.kind == "agent" or call.conversation not in with_agent)
    }


def previous_calls(calls: Sequence[Call]) -> list[int | None]:
    """For each call, the index of the last turn before it in the same conversation."""
    numbers = turns(calls)
    last: dict[str, int] = {}
    found = []
    for index, call in enumerate(calls):
        found.append(last.get(call.conversation))
        if call.call in numbers:
            last[call.conversation] = index
    return found


def _stored(call: Call) -> int:
    """How much of its prompt the cache took. Some providers take only a part, and say so."""
    if call.written_tokens is None or call.cached_tokens is None:
        return call.prompt_tokens or 0
    return call.cached_tokens + call.written_tokens


class Marker:
    """Marks the calls of one attempt."""

    def __init__(self, manifest: Manifest, attempt: Attempt, calls: Sequence[Call]) -> None:
        setup = manifest.setup
        layout = (setup.details.get("layout") if setup else None) or {}
        # A proxy's recording has no layout, and its block size is a guess.
        self._block_size = setup.conditions.get("block_size") if setup and layout else None
        self._block_size = None if manifest.own_provider else self._block_size
        self._slack = (self._block_size or PROVIDER_STEP_TOKENS) + TEMPLATE_TOKENS
        uncached = any(arm.uncached for arm in manifest.arms if arm.name == attempt.arm)
        # The stored layout is the first start's, which may have been that of an uncached arm.
        mixed = any(arm.uncached for arm in manifest.arms)
        self._caching = not uncached and (mixed or layout.get("caching", True))
        self._source = "measured" if manifest.own_provider else attempt.source
        self._turns = turns(calls)
        answered = (call.call for call in calls if not call.error)
        self._hits_alone = dict(zip(answered, attempt.cold_hits or (), strict=False))
        if attempt.missed_hits is not None:  # the hits were held against the model of the cache
            self._lost_some = attempt.missed_hits > 0
        else:  # a server that never gives a hit may have no cache to evict from
            self._lost_some = self._source != "predicted" and any(c.cached_tokens for c in calls)

    def lost(self, call: Call, previous: Call) -> int | None:
        """The tokens by which its hit fell short of the prompt before it, or 0 within rounding."""
        if call.cached_tokens is None or call.prompt_tokens is None:
            return None
        short = min(_stored(previous), call.prompt_tokens) - call.cached_tokens
        return short if short > self._slack else 0

    def marks(self, call: Call, previous: Call | None, edited: bool | None) -> list[Mark]:
        """`edited` is None where the text is unknown. A miss is a break with no known cause."""
        if call.call not in self._turns:
            return []
        found: list[Mark] = ["edit"] if edited else []
        if call.cached_tokens is None or not self._caching:
            return found
        before = _stored(previous) if previous else 0
        large = self._block_size is not None or before >= PROVIDER_LEAST_TOKENS
        short = large and call.cached_tokens < before - self._slack
        if (expected := self._hits_alone.get(call.call)) is None:
            evicted = short and edited is False and self._lost_some
        elif self._source == "predicted":
            evicted = call.cached_tokens < expected
        else:
            # A live model's own tokens need not be those that the template makes of its reply.
            expected = min(expected, before) if self._source == "measured" else expected
            evicted = call.cached_tokens < expected - self._slack
        if evicted:
            found.append("eviction")
        return found or (["miss"] if short else [])
