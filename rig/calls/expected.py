"""The hits that an attempt would have had with the cache to itself."""

from collections.abc import Sequence

import numpy as np

from rig.cache.full_attention import UnboundedCache
from rig.core.arrays import Ids
from rig.core.ids import ID_LENGTH
from rig.record.views import Exchange
from rig.tokens.tokenizer import Tokenizer


def token_ids(sent: Exchange, tokenizer: Tokenizer) -> tuple[Ids, Ids]:
    """A request's prompt and its reply."""
    reply = np.array(sent.output_ids or [], np.int32)
    if not sent.prompt:
        return np.array(sent.prompt_ids, np.int32), reply
    if sent.reply:
        reply = tokenizer.reply_ids(sent.reply, sent.tools)
    return tokenizer.prompt_ids(sent.prompt, sent.tools), reply


def hits_when_alone(
    calls: Sequence[Exchange], hits: Sequence[int], tokenizer: Tokenizer, block_size: int
) -> int:
    """By the model of the cache. A call that hit more, on another attempt's text, counts so."""
    cache = UnboundedCache(block_size)
    # A salt begins with the id that a miss replaces. The rest is a request log's own.
    return sum(
        max(hit, cache.request(*token_ids(sent, tokenizer), sent.salt[ID_LENGTH:]))
        for sent, hit in zip(calls, hits, strict=False)  # a last call may have been refused
    )
