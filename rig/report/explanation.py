"""An explanation, for the terminal."""

from collections.abc import Iterator
from typing import Any

from rig.core.grammar import singular


def explanation_text(document: dict[str, Any], top: int) -> Iterator[str]:
    for arm in document["arms"]:
        total = arm["uncached_tokens"]
        yield f"{arm['name']} [{document['source']}]: {total:,} uncached tokens in all"
        for cause in arm["causes"]:
            yield f"  {cause['tokens']:>12,}  {cause['tokens'] / total:6.1%}  {cause['cause']}"
        if share := arm["fixed_prefix_share"]:
            yield f"  The tools and system prompt are {share:.1%} of the prompt tokens."
        for found in sorted(arm["breaks"], key=lambda found: -found["tokens"])[:top]:
            where = f" in message {found['message']} ({found['role']})" if found["role"] else ""
            yield (
                f"  {found['task']}, call {found['call']}: {found['cause']}{where}, "
                f"{found['tokens']:,} tokens"
            )
            for label, key in (("after", "before"), ("was", "was"), ("now", "after")):
                if found[key] is not None:
                    yield f"    {label:>5} {found[key]!r}"
        yield from _rest(arm["breaks"], top, "breaks")
        for fact in arm["lost_facts"][:top]:
            yield (
                f"  {fact['task']}: {fact['fact']!r} was dropped at call {fact['dropped']} "
                f"and used at call {fact['used']}"
            )
        yield from _rest(arm["lost_facts"], top, "lost facts")
        yield ""
    for spike in sorted(document["provider_spikes"], key=lambda s: -s["uncached_tokens"])[:top]:
        yield (
            f"{spike['task']}, call {spike['call']}: the provider reported "
            f"{spike['uncached_tokens']:,} uncached tokens, for {spike['growth']:,} new ones"
        )
    yield from _rest(document["provider_spikes"], top, "spikes")
    yield from (f"Warning: {warning}" for warning in document["warnings"])
    yield from (f"Note: {note}" for note in document["notes"])


def _rest(items: list[Any], top: int, what: str) -> Iterator[str]:
    if len(items) > top:
        yield singular(f"  ... and {len(items) - top:,} more {what}: see --top or --json.")
