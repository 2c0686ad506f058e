"""What the ways to keep a cache through a pause would have saved, on the same calls.

Each gives a saving for `per_tokens` tokens, which is below zero where it would have cost more.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from rig.results.losses import ASIDE, PAUSE, POLICY_CALL, Billed
from rig.wire.providers import rules_of

PING_AT = 0.9  # of the lifetime
MOST_PINGS = 24
SUMMARY_TOKENS = 4000


def remedies(calls: Sequence[Billed], per_tokens: int) -> list[dict[str, Any]]:
    """The best comes first. Those that do not apply to these providers are left out."""
    priced = [each for each in calls if each.rates and each.cause not in (ASIDE, POLICY_CALL)]
    found = [*_other_lifetime(priced), *_keep_alive(priced), *_compact(priced)]
    found = [each | {"saving": each["saving"] / per_tokens} for each in found]
    return sorted(found, key=lambda each: -each["saving"])


def _other_lifetime(calls: Sequence[Billed]) -> Iterator[dict[str, Any]]:
    savings: dict[float, float] = {}
    for each in calls:
        rules, rates = rules_of(each.call.model), each.rates
        if not rates or not rules.long_expiry_s or rates.write(True) == rates.write(False):
            continue
        written, between = (
            each.call.written_tokens,
            rules.expiry_s < each.pause_s <= rules.long_expiry_s,
        )
        written = each.prompt - each.cached if written is None else written
        saving = written * (rates.write(each.long) - rates.write(not each.long))
        if between and each.long:
            saving -= each.cached * (rates.write(False) - rates.cache_read)
        elif between and each.cause == PAUSE:
            saving += each.lost * (rates.write(True) - rates.cache_read)
        other_s = rules.expiry_s if each.long else rules.long_expiry_s
        savings[other_s] = savings.get(other_s, 0) + saving
    for seconds, saving in savings.items():
        yield {"remedy": "lifetime", "saving": saving, "seconds": seconds}


def _keep_alive(calls: Sequence[Billed]) -> Iterator[dict[str, Any]]:
    """A request that only reads the prompt, shortly before each expiry. Nobody knows whether the
    user will come back, so it also runs in pauses that outlast it, and after a last call."""
    if not any(each.cause == PAUSE for each in calls):
        return
    following = {each.before: each for each in calls}
    savings = [0.0] * (MOST_PINGS + 1)  # by the most pings in one pause
    for each in calls:
        after, life_s = following.get(each), each.sure_life_s
        if not each.rates or not (each.cached or each.call.written_tokens):
            continue
        due = int(after.pause_s // (PING_AT * life_s)) if after else MOST_PINGS
        for most in range(1, MOST_PINGS + 1) if due else ():
            savings[most] -= min(due, most) * each.prompt * each.rates.cache_read
            if after and after.cause == PAUSE and after.pause_s <= (most * PING_AT + 1) * life_s:
                savings[most] += after.lost * after.premium
    best = max(range(1, MOST_PINGS + 1), key=savings.__getitem__)
    yield {"remedy": "keep-alive", "saving": savings[best], "pings": best}


def _compact(calls: Sequence[Billed]) -> Iterator[dict[str, Any]]:
    """Before each pause that lost the cache, where that pays at once. The summary reads the cache
    while it is there, and then takes the place of all but the conversation's first prompt."""
    savings, first = [], dict[Billed | None, int]()
    for each in calls:
        first[each] = first.get(each.before, each.prompt)
        if each.cause == PAUSE and (rates := each.rates):
            spared = max(0, each.lost - max(0, first[each] - each.cached) - SUMMARY_TOKENS)
            summary = (each.lost + each.cached) * rates.cache_read + SUMMARY_TOKENS * rates.output
            savings.append(spared * (each.premium + rates.cache_read) - summary)
    if paying := [saving for saving in savings if saving > 0]:
        yield {"remedy": "compact", "saving": sum(paying), "pauses": len(paying)}
