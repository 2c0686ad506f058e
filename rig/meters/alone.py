"""The hits that an attempt would have had with the cache to itself."""

from collections.abc import Sequence

import numpy as np

from rig.engines.cache_model import UnboundedCache
from rig.meters.calls import ID_LENGTH
from rig.record.views import Seen
from rig.tokens.tokenizer import Ids, Tokenizer


def token_ids(seen: Seen, tokenizer: Tokenizer) -> tuple[Ids, Ids]:
    """A request's prompt and its reply."""
    reply = np.array(seen.output_ids or [], np.int32)
    if not seen.prompt:
        return np.array(seen.prompt_ids, np.int32), reply
    if seen.reply:
        reply = tokenizer.reply_ids(seen.reply, seen.tools)
    return tokenizer.prompt_ids(seen.prompt, seen.tools), reply


def hits_when_alone(
    calls: Sequence[Seen], hits: Sequence[int], tokenizer: Tokenizer, block_size: int
) -> int:
    """By the model of the cache. A call that hit more, on another attempt's text, counts so."""
    cache = UnboundedCache(block_size)
    # A salt begins with the id that a miss replaces. The rest is a request log's own.
    return sum(
        max(hit, cache.request(*token_ids(seen, tokenizer), seen.salt[ID_LENGTH:]))
        for seen, hit in zip(calls, hits, strict=False)  # a last call may have been refused
    )
