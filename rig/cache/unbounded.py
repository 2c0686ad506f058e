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
        # The search goes on from where the prompt leaves the last one.
        branch, at = self._last, common_prefix(prompt, self._last_prompt)
        while branch.parent and branch.start >= at:
            branch = branch.parent
        rest = np.concatenate([prompt[at:], output])
        while True:
            same = common_prefix(rest, branch.tokens[at - branch.start :])
            at, rest = at + same, rest[same:]
            if not len(rest):
                break
            if (key := (at, int(rest[0]))) not in branch.forks:
                branch.forks[key] = branch = _Branch(branch, at, rest.copy())
                break
            branch = branch.forks[key]
        self._last, self._last_prompt = branch, prompt
        return min(at, len(prompt))


class UnboundedCache:
    """For full attention, the rules then come down to the longest prefix seen under the salt."""

    def __init__(self, block_size: int) -> None:
        self._size = block_size
        self._seen: dict[str, PrefixTree] = defaultdict(PrefixTree)

    def request(self, prompt: Ids, output: Ids, salt: str) -> int:
        shared = self._seen[salt].add(prompt, output[:-1])
        return min(shared, len(prompt) - 1) // self._size * self._size


class HostedCache:
    def __init__(self, rules: Hosted) -> None:
        self._rules = rules
        self._used_s: dict[int, float] = {}
        self.written = 0
        """The tokens that the last request wrote. The others that missed are plain input."""

    def request(self, prompt: Ids, output: Ids, salt: str, now_s: float = 0) -> int:
        stored, searched = self._places(prompt)
        keys = dict(zip(searched, keys_at(prompt, salt, searched), strict=True))
        oldest_s = now_s - self._rules.expiry_s
        alive = (at for at, key in keys.items() if self._used_s.get(key, -np.inf) >= oldest_s)
        hit = max(alive, default=0)
        for at in [*stored, hit] if hit else stored:
            self._used_s[keys[at]] = now_s
        self.written = max([*stored, hit]) - hit
        return hit

    def _places(self, prompt: Ids) -> tuple[list[int], list[int]]:
        """The lengths at which this prompt is stored, and those at which it is looked for."""
        rules = self._rules
        if not rules.breakpoints:
            steps = list(range(rules.min_tokens, len(prompt) + 1, rules.step_tokens))
            return steps, steps
        ends = [int(at) for at in np.flatnonzero(prompt == rules.marker) if at > 2] or [len(prompt)]
        marked = [i % len(ends) for i in rules.breakpoints if -len(ends) <= i < len(ends)]
        near = {at for i in marked for at in ends[max(0, i - LOOK_BACK) : i + 1]}
        stored = [ends[i] for i in marked if ends[i] >= rules.min_tokens]
        return stored, [at for at in near if at >= rules.min_tokens]


def unbounded(layout: Layout) -> UnboundedCache | Scheduler | HostedCache:
    if layout.hosted:
        return HostedCache(layout.hosted)  # nothing expires in it unless it is told the time
    if layout.plain or not layout.caching:
        return UnboundedCache(layout.block_size if layout.caching else 2**62)
    return Scheduler(replace(layout, blocks=None, offload_blocks=0))
