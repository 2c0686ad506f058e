from dataclasses import dataclass

from rig.core.messages import LastCall, Message
from rig.policies.edits import at_least, masked, with_masked
from rig.policies.history import History
from rig.policies.thrifty import first_to_mask

ROUNDING = 1024  # a hit may fall short by this much from the size of the cache's blocks alone
MEMORY = 0.7  # the weight of the earlier calls in the share of hits that is lost


def frugal(
    history: History, keep: int = 5, ratio: float = 0.08, expiry_s: float = 0.0
) -> list[Message]:
    """Like `thrifty`, but it masks sooner as the cache loses hits, and at once on its expiry."""
    at_least(1, keep=keep)
    return masked_when_it_pays(history, history.observations[:-keep], ratio, expiry_s)


def masked_when_it_pays(
    history: History, dispensable: list[int], ratio: float, expiry_s: float
) -> list[Message]:
    at_least(0, expiry_s=expiry_s)
    if not 0 <= ratio <= 1:
        raise ValueError("ratio must be between 0 and 1")
    state, last = history.state, history.last_call
    hidden, judged = state.setdefault("hidden", set()), state.setdefault("judged", set())
    cache: _Cache = state.setdefault("cache", _Cache())
    cache.learn(last)
    shown = with_masked(history, (i for i in history.observations if history.origin(i) in hidden))
    stale = [i for i in dispensable if history.origin(i) not in judged]
    now: list[int] = []
    if last and 0 < expiry_s < last.seconds_since:  # everything is written again in any case
        now = [
            i for i in dispensable if history.tokens(shown[i]) > history.tokens(masked(shown[i]))
        ]
        now = [i for i in now if history.origin(i) not in hidden]
        cache.could_hit = 0
    elif stale:
        # A token that the cache loses is read at the write price.
        ratio += (1 - ratio) * cache.lost
        extra = cache.lost_by_edit and cache.lost_by_edit * sum(
            map(history.tokens, shown[: stale[0]])
        )
        if (start := first_to_mask(history, stale, ratio, extra)) is not None:
            now = stale[start:]
            cache.could_hit, cache.edited = sum(map(history.tokens, shown[: now[0]])), True
    if now:
        hidden.update(map(history.origin, now))
        judged.update(map(history.origin, stale))
        state["rent"] = 0
    for i in now:
        shown[i] = masked(shown[i])
    return shown


@dataclass
class _Cache:
    """What the hits have shown of the cache, each as a share of the tokens that could have hit."""

    lost: float = 0
    lost_by_edit: float = 0
    """Before an edit's own place, where the cache can resume only at a few places."""
    could_hit: int = 0
    edited: bool = False
    """Both are of the call that is being made."""

    def learn(self, last: LastCall | None) -> None:
        if last and last.cached_tokens is not None and self.could_hit > ROUNDING:
            missed = self.could_hit - last.cached_tokens
            share = missed / self.could_hit if missed > ROUNDING else 0
            if self.edited:
                self.lost_by_edit = max(0, share - self.lost)
            if not self.edited or share < self.lost:
                self.lost = MEMORY * self.lost + (1 - MEMORY) * share
        self.could_hit, self.edited = (last and last.prompt_tokens) or 0, False
