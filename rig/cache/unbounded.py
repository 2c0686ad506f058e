"""The caches that never fill: a server's with one request at a time, and a provider's."""

from collections import defaultdict
from dataclasses import dataclass, field, replace

import numpy as np

from rig.cache.layout import Hosted, Layout
from rig.cache.request import keys_at
from rig.cache.scheduler import Scheduler
from rig.core.arrays import Ids, common_prefix

LOOK_BACK = 20  # messages before a breakpoint at which a stored prompt is still found


@dataclass(slots=True)
class _Branch:
    """The tokens from `start` on of a request that left those before it there."""

    parent: "_Branch | None"
    start: int
    tokens: Ids
    forks: dict[tuple[int, int], "_Branch"] = field(default_factory=dict)
    """By their start and their first token."""


class PrefixTree:
    """All the texts so far, as a tree that holds each token once."""

    def __init__(self) -> None:
        self._last_prompt = np.empty(0, np.int32)
        self._last = _Branch(None, 0, self._last_prompt)

    def add(self, prompt: Ids, output: Ids) -> int:
        """Gives how far the prompt is the start of an earlier text."""
        branch, at, rest = self.find(prompt, output)
        if len(rest):
            fork = branch.forks[at, int(rest[0])] = _Branch(branch, at, rest.copy())
            branch = fork
        self._last, self._last_prompt = branch, prompt
        return min(at, len(prompt))

    def find(self, prompt: Ids, output: Ids) -> tuple[_Branch, int, Ids]:
        """The branch on which a text leaves the tree, its position there, and the rest of it."""
        # The search goes on from where the prompt leaves the last one.
        branch, at = self._last, common_prefix(prompt, self._last_prompt)
        while branch.parent and branch.start >= at:
            branch = branch.parent
        rest = np.concatenate([prompt[at:], output])
        while True:
            same = common_prefix(rest, branch.tokens[at - branch.start :])
            at, rest = at + same, rest[same:]
            if not len(rest) or (fork := branch.forks.get((at, int(rest[0])))) is None:
                return branch, at, rest
            branch = fork


class UnboundedCache:
    """For full attention, the rules then come down to the longest prefix seen under the salt."""

    def __init__(self, block_size: int) -> None:
        self._size = block_size
        self._seen: dict[str, PrefixTree] = defaultdict(PrefixTree)

    def request(self, prompt: Ids, output: Ids, salt: str) -> int:
        shared = self._seen[salt].add(prompt, output[:-1])
        return min(shared, len(prompt) - 1) // self._size * self._size

    def would_hit(self, prompt: Ids, salt: str) -> int:
        _, shared, _ = self._seen[salt].find(prompt, prompt[:0])
        return min(shared, len(prompt) - 1) // self._size * self._size


class HostedCache:
    def __init__(self, rules: Hosted) -> None:
        self._rules = rules
        self._used_s: dict[int, float] = {}
        self.now_s = 0.0
        """Nothing expires unless this is moved on."""

    def request(self, prompt: Ids, output: Ids, salt: str) -> int:
        hit = self.would_hit(prompt, salt)
        used = [at for at in [*self._places(prompt)[0], hit] if at]
        self._used_s.update(dict.fromkeys(keys_at(prompt, salt, used), self.now_s))
        return hit

    def would_hit(self, prompt: Ids, salt: str) -> int:
        searched, oldest_s = self._places(prompt)[1], self.now_s - self._rules.expiry_s
        keys = zip(searched, keys_at(prompt, salt, searched), strict=True)
        return max(
            (at for at, key in keys if self._used_s.get(key, -np.inf) >= oldest_s), default=0
        )

    def written(self, prompt: Ids, hit: int) -> int:
        """The tokens that a request stores. The others that missed are plain input."""
        return max([*self._places(prompt)[0], hit]) - hit

    def _places(self, prompt: Ids) -> tuple[list[int], list[int]]:
        """The lengths at which this prompt is stored, and those at which it is looked for."""
        rules = self._rules
        if not rules.breakpoints:
            steps = list(range(rules.min_tokens, len(prompt) + 1, rules.step_tokens))
            return steps, steps
        starts = np.flatnonzero(prompt[:-1] == rules.marker).tolist()
        ends = [at for at in starts if at > 2] or [len(prompt)]
        # A template may give the tools a turn of their own, in the role of the system prompt.
        while starts and ends[1:] and prompt[ends[0] + 1] == prompt[starts[0] + 1]:
            del ends[0]
        marked = [i % len(ends) for i in rules.breakpoints if -len(ends) <= i < len(ends)]
        near = {at for i in marked for at in ends[max(0, i - LOOK_BACK) : i + 1]}
        stored = [ends[i] for i in marked if ends[i] >= rules.min_tokens]
        return stored, [at for at in near if at >= rules.min_tokens]


def unbounded(layout: Layout) -> UnboundedCache | Scheduler | HostedCache:
    if layout.hosted:
        return HostedCache(layout.hosted)
    if layout.plain or not layout.caching:
        return UnboundedCache(layout.block_size if layout.caching else 2**62)
    return Scheduler(replace(layout, blocks=None, offload_blocks=0))
