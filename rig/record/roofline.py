"""What a step of an engine costs on a card, from its arithmetic, its reads and a fixed overhead."""

from typing import Any

import numpy as np
from pydantic import BaseModel, FiniteFloat

from rig.core.arrays import Floats

SOFTNESS = 3  # reading and computing overlap, but not wholly. Infinity would be the plain maximum


class Roofline(BaseModel):
    """Each time is that of one card, of `cards` that work at once."""

    card: str
    cards: int
    call_s: FiniteFloat
    step_s: FiniteFloat
    request_s: FiniteFloat
    """The overheads of a call, of a step, and of each request in a step."""
    dense_read_s: FiniteFloat
    expert_read_s: FiniteFloat
    expert_share: FiniteFloat
    """To read the weights that every token needs, and all experts, of which it needs a share."""
    token_s: FiniteFloat
    link_s: FiniteFloat
    """To compute one token, and to exchange it among the cards."""
    head_s: FiniteFloat
    state_s: FiniteFloat
    """For each request: to compute its next token's odds, and to read and write its states."""
    cache_read_s: tuple[FiniteFloat, FiniteFloat]
    attend_s: tuple[FiniteFloat, FiniteFloat]
    """For one token of context, in the layers with full attention and in those with a `window`."""
    window: int
    batched_tokens: int
    awake_w: FiniteFloat
    compute_w: FiniteFloat
    memory_w: FiniteFloat
    most_w: FiniteFloat
    """Above idle, for all cards: in any step, more while they compute or read, and at most."""
    seconds_margin: FiniteFloat
    joules_margin: FiniteFloat
    """The relative half-widths of the intervals."""

    def step(self, tokens: Any, requests: Any, read: Any, attended: Any) -> tuple[Any, Any]:
        """Its seconds, and its joules above idle, for numbers or arrays. `read` is the context of
        the requests that decode, and `attended` that of each token that is prefilled, in sum. Both
        are pairs: the whole context, and what of it is within the window."""
        weights_s = self.dense_read_s + self.expert_read_s * (1 - (1 - self.expert_share) ** tokens)
        compute_s = self.token_s * tokens + self.head_s * requests
        cache_s = self.cache_read_s[0] * read[0] + self.cache_read_s[1] * read[1]
        cache_s += self.state_s * requests
        attend_s = self.attend_s[0] * attended[0] + self.attend_s[1] * attended[1]
        seconds = (weights_s**SOFTNESS + compute_s**SOFTNESS) ** (1 / SOFTNESS) + cache_s + attend_s
        seconds += self.step_s + self.request_s * requests + self.link_s * tokens
        joules = self.compute_w * (compute_s + attend_s) + self.memory_w * (weights_s + cache_s)
        return seconds, np.minimum(joules + self.awake_w * seconds, self.most_w * seconds)

    def calls(self, table: Floats) -> tuple[Floats, Floats]:
        """For calls that come one at a time, as rows of prompt, uncached and output tokens."""
        prompt, uncached, output = table.T
        chunks = np.maximum(1, np.ceil(uncached / self.batched_tokens))
        chunk, decoded = uncached / chunks, np.maximum(0, output - 1)
        before, during = prompt - uncached / 2, prompt + decoded / 2
        attended = chunk * before, chunk * np.minimum(before, self.window)
        prefill = self.step(chunk, 1, (0, 0), attended)
        decode = self.step(1, 1, (during, np.minimum(during, self.window)), (0, 0))
        seconds, joules = (chunks * a + decoded * b for a, b in zip(prefill, decode, strict=True))
        return seconds + self.call_s, joules
