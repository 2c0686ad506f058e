"""Sends turns whose replies are fixed, so that the cache behaves as if the model wrote them."""

import numpy as np

from rig.core.arrays import Ids, common_prefix


class StandIns:
    """Remembers, for one attempt, which tokens the engine wrote in the place of each fixed reply.

    A server cannot be told what to write, only how much. Its cache then holds its own tokens
    where the history has the reply. Wherever a later prompt's prefix runs through such a reply,
    those tokens are sent instead, and the prompt hits exactly as far as the real one would.
    """

    def __init__(self) -> None:
        self._earlier: list[tuple[Ids, Ids]] = []  # each request as meant, and as it was cached

    def translate(self, prompt: Ids) -> Ids:
        if not self._earlier:
            return prompt
        lengths = [common_prefix(prompt, meant) for meant, _ in self._earlier]
        shared = max(lengths)
        meant, cached = self._earlier[lengths.index(shared)]
        sent = np.concatenate([cached[:shared], prompt[shared:]])
        if shared < min(len(sent), len(cached)) and sent[shared] == cached[shared]:
            sent[shared] = meant[shared]  # the engine's token matched by luck; the prefix ends here
        return sent

    def remember(self, prompt: Ids, reply: Ids, sent: Ids, written: list[int]) -> None:
        meant = np.concatenate([prompt, reply])
        if self._earlier and common_prefix(meant, last := self._earlier[-1][0]) == len(last):
            self._earlier.pop()  # the new request holds all of it
        self._earlier.append((meant, np.concatenate([sent, np.array(written, np.int32)])))
