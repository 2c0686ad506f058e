"""The prefix cache of a provider's API."""

import numpy as np

from rig.cache.layout import Hosted
from rig.cache.request import keys_at
from rig.core.arrays import Ids

LOOK_BACK = 20  # messages before a breakpoint at which a stored prompt is still found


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
