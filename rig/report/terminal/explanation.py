"""Words what `rig explain` prints: where cache hits were lost, why, and at what cost.

A *break* is a call that lost hits. A *remedy* is a change of the agent's settings, priced on the
same calls. A document whose source is "billed" goes by a provider's counts alone.
"""

from collections.abc import Iterator
from typing import Any

from rig.core.grammar import counted
from rig.core.terminal import wrapped
from rig.report.notes.wording import condensed_warnings
from rig.report.terminal.local_servers import (
    about_coarse_blocks,
    about_server,
    about_unknown_hits,
    how_to_settle,
    named,
    remedy_lines,
    waiting,
)
from rig.report.words import compactions_of, duration, money

Json = dict[str, Any]

# Without `--top`, the lists are cut to these lengths.
DEFAULT_CONVERSATIONS = 3
DEFAULT_BREAKS = 5
DEFAULT_BILLED_BREAKS = 1
SHORTEST_PAUSE_SHOWN_S = 300
SMALL_LOSS = 0.05  # as a share of the bill
NEXT_STEP = "Next, to see whether a shorter history would lower the bill, run rig predict."
REMEDY_INDENT = " " * 20  # This aligns a remedy's second line with the text of its first.


def explanation_text(document: Json, top: int | None) -> str:
    """Return the explanation, wrapped. Without `top`, that of a bill is cut to fit a screen."""
    text = "\n".join(_lines(document, top))
    lines = []
    for line in text.split("\n"):
        lines += wrapped(line) or [""]
    return "\n".join(lines)


def _lines(document: Json, top: int | None) -> Iterator[str]:
    """Yield the bill if there is one, each arm's breaks, and then the warnings and notes."""
    bill = document["billed"]
    is_billed = document["source"] == "billed"
    if top is None and is_billed and _has_lost_little(bill):
        yield from _about_small_loss(document)
        return
    if top is None:
        most_conversations = DEFAULT_CONVERSATIONS
        most_breaks = DEFAULT_BILLED_BREAKS if is_billed else DEFAULT_BREAKS
        warnings = condensed_warnings(document["caveats"])
    else:
        most_conversations = top
        most_breaks = top
        warnings = document["warnings"]

    yield from about_server(bill)
    yield from about_unknown_hits(bill)
    if bill["calls"]:
        yield from _about_total(bill)
        yield from _about_lost_hits(bill)
        yield from about_coarse_blocks(bill)
        yield from about_remedies(bill)
        yield from _about_conversations(bill, most_conversations)
        yield ""
    for arm in document["arms"]:
        if not is_billed:
            yield from _uncached_by_cause(arm, document["source"])
        elif arm["breaks"]:
            yield "The calls that lost most:"
        yield from _about_breaks(arm["breaks"], most_breaks, bill["currency"])
        yield from _about_lost_facts(arm["lost_facts"], most_breaks)
        if not is_billed:
            yield ""
    yield from _caveat_lines(warnings, document["notes"])


def _caveat_lines(warnings: list[str], notes: list[str]) -> Iterator[str]:
    for warning in warnings:
        yield f"Warning: {warning}"
    for note in notes:
        yield f"Note: {note}"


def _about_total(bill: Json) -> Iterator[str]:
    """Yield what the agent cost as it ran, and which parts of that the logs have no counts for."""
    currency = bill["currency"]
    cost = bill["priced_cost"]
    conversations = counted(len(bill["conversations"]), "conversations")
    calls = f"{counted(bill['calls'], 'calls')} in {conversations}"
    if cost is None:
        yield f"Your agent as it ran: {calls}, with {bill['prompt_tokens']:,} prompt tokens."
    else:
        amount = money(cost, currency)
        if currency is None:
            amount += " in the price table's units"
        if bill["unpriced"]:
            amount += ", for the models that have a price"
        yield f"Your agent as it ran cost {amount}: {calls}."

    if cost and bill["estimated_output"]:
        output = bill["estimated_output"]
        yield (
            f"{money(output['cost'], currency)} of that is an estimate, since the logs lack the "
            f"output's count in {counted(output['calls'], 'calls')}."
        )
    summaries = bill["unlogged_summaries"]
    if summaries and summaries["cost"]:
        yield (
            f"About {money(summaries['cost'], currency)} comes on top, for "
            f"{counted(summaries['calls'], 'compactions')} that the logs have no counts for."
        )


def _about_lost_hits(bill: Json) -> Iterator[str]:
    """Yield what lost hits cost in all, and then a line for each cause."""
    currency = bill["currency"]
    cost = bill["priced_cost"]
    if not bill["causes"]:
        yield (
            "It lost hits only by rounding." if bill["coarse_blocks"] else "It lost no cache hits."
        )
    elif cost:
        lost = bill["priced_lost_cost"]
        yield f"Lost cache hits caused {money(lost, currency)} of the bill, or {lost / cost:.0%}:"
    else:
        verb = "Its server computed again" if bill["servers"] else "It paid again for"
        yield f"{verb} {bill['lost_tokens']:,} tokens whose hits were lost:"
    for cause in bill["causes"]:
        amount = "" if cause["cost"] is None else money(cause["cost"], currency)
        size = size_of_loss(cause)
        name = named(cause["cause"], cause["likeliest"])
        yield f"  {amount:>10}  {name} ({size})" if amount else f"  {name} ({size})"
        yield from remedy_lines(cause["remedies"])
    if any(cause["proxy_would_settle"] for cause in bill["causes"]):
        yield how_to_settle(bill)


def _has_lost_little(bill: Json) -> bool:
    """Tell whether a provider's bill has lost too little to act on, and no setting would help."""
    cost = bill["priced_cost"]
    has_remedy = bill["remedies"] or any(cause["remedies"] for cause in bill["causes"])
    has_more_to_tell = bill["servers"] or bill["without_hits"] or bill["coarse_blocks"]
    if not cost or not bill["causes"] or has_remedy or has_more_to_tell:
        return False
    return bool(bill["priced_lost_cost"] < SMALL_LOSS * cost)


def _about_small_loss(document: Json) -> Iterator[str]:
    """Yield the bill and its causes of loss, but not the calls, which are not worth a look."""
    yield from _about_total(document["billed"])
    yield from _about_lost_hits(document["billed"])
    yield "That is too little to act on, and the rig has no setting of your agent's to suggest."
    yield "To list the calls all the same, add --top 10."
    yield ""
    caveats = [caveat for caveat in document["caveats"] if caveat["kind"] != "frozen_hits"]
    yield from _caveat_lines(condensed_warnings(caveats), document["notes"])
    yield NEXT_STEP


def size_of_loss(cause: Json) -> str:
    """Return the tokens and calls that were lost to a cause, and the seconds if they are known."""
    size = f"{cause['tokens']:,} tokens in {counted(cause['calls'], 'calls')}"
    if cause["seconds"] is None:
        return size
    return f"{size}, {waiting(cause['seconds'], cause['seconds_are_estimated'])} of waiting"


def about_remedies(bill: Json) -> Iterator[str]:
    """Yield what each remedy would have saved or added."""
    remedies = bill["remedies"]
    currency = bill["currency"]
    if remedies:
        yield "\nWhat a change would have done to the same calls:"
    for remedy in remedies:
        effect = "saves" if remedy["saving"] >= 0 else "adds "
        amount = money(abs(remedy["saving"]), currency)
        yield f"  {effect} {amount:>10}  {_describe_remedy(remedy, currency)}"
    if remedies and all(remedy["saving"] <= 0 for remedy in remedies):
        yield "  No such change lowers the bill, so keep your settings."
    any_adds_summaries = any("wait_s" in remedy for remedy in remedies)
    if any_adds_summaries:
        source = compactions_of(bill["compaction"]["seen"])
        yield f"  The cost of a summary is that of {source}. A summary also forgets detail."


def _describe_remedy(remedy: Json, currency: str | None) -> str:
    """Return what to change, and for a remedy that adds summaries a second line on its range."""
    setting = remedy["setting"]
    if remedy["remedy"] == "lifetime":
        return f"a cache lifetime of {duration(remedy['seconds'])}: {setting}"
    if remedy["remedy"] == "window":
        change = f"compacting earlier: {setting}"
    else:
        change = f"typing {setting} before {counted(remedy['pauses'], 'long pauses')}"
    least, most = (money(amount, currency) for amount in remedy["saving_range"])
    summaries = counted(remedy["compactions"], "more summaries")
    wait = duration(remedy["wait_s"])
    return f"{change}\n{REMEDY_INDENT}{least} to {most}, with {summaries} and {wait} of waiting"


def _about_conversations(bill: Json, top: int) -> Iterator[str]:
    """Yield the `top` conversations that lost most, if there are several and hits were lost."""
    if len(bill["conversations"]) <= 1 or not bill["causes"]:
        return
    yield "\nThe conversations that lost most:"
    currency = bill["currency"]
    losers = [conversation for conversation in bill["conversations"] if conversation["lost_tokens"]]
    for conversation in losers[:top]:
        if conversation["cost"] is None:
            amount = f"{conversation['lost_tokens']:,} tokens"
        else:
            lost = money(conversation["lost_cost"], currency)
            amount = f"{lost} of its {money(conversation['cost'], currency)}"
        labels = [conversation[key] for key in ("date", "project", "name") if conversation[key]]
        yield f"  {amount:>24}  {'  '.join(labels)}"


def _uncached_by_cause(arm: Json, source: str) -> Iterator[str]:
    """Yield an arm's uncached tokens, and then a line for each cause with its share of them."""
    total = arm["uncached_tokens"]
    if total is None:
        yield f"{arm['name']} [{source}]: the uncached tokens are unknown, since no call has counts"
        return
    yield f"{arm['name']} [{source}]: {total:,} uncached tokens in all"
    for cause in arm["causes"]:
        yield f"  {cause['tokens']:>12,}  {cause['tokens'] / total:6.1%}  {cause['cause']}"
    if share := arm["fixed_prefix_share"]:
        yield f"  The tools and system prompt are {share:.1%} of the prompt tokens."


def _about_breaks(breaks: list[Json], top: int, currency: str | None) -> Iterator[str]:
    """Yield the `top` breaks that lost most money, or most tokens where the cost is the same."""

    def loss(cache_break: Json) -> tuple[float, int]:
        return cache_break.get("cost") or 0, cache_break["tokens"]

    for cache_break in sorted(breaks, key=loss, reverse=True)[:top]:
        yield from _about_break(cache_break, currency)
    yield from _count_of_rest(breaks, top, "losses")


def _about_break(cache_break: Json, currency: str | None) -> Iterator[str]:
    """Yield a line on one break, and then the text around the change that caused it, if known."""
    cause = named(cache_break["cause"], is_guess=False)
    line = f"  {cache_break['task']}, call {cache_break['call']}: {cause}"
    if cache_break["role"]:
        line += f" in message {cache_break['message']} ({cache_break['role']})"
    pause_s = cache_break.get("pause_s") or 0
    if pause_s >= SHORTEST_PAUSE_SHOWN_S:
        line += f", after {duration(pause_s)}"
    line += f". It lost {cache_break['tokens']:,} tokens"
    if cache_break.get("cost"):
        line += f", or {money(cache_break['cost'], currency)}"
    yield f"{line}."

    # The change came after the text `before`. An empty old or new text is shown too, since it
    # means that something was inserted or removed.
    if cache_break["before"]:
        yield f"    after {cache_break['before']!r}"
    if cache_break["was"] is not None:
        yield f"      was {cache_break['was']!r}"
    if cache_break["after"] is not None:
        yield f"      now {cache_break['after']!r}"


def _about_lost_facts(facts: list[Json], top: int) -> Iterator[str]:
    """Yield the first `top` facts that a policy dropped before the agent used them."""
    for fact in facts[:top]:
        yield (
            f"  {fact['task']}: {fact['fact']!r} was dropped at call {fact['dropped']} "
            f"and used at call {fact['used']}"
        )
    yield from _count_of_rest(facts, top, "lost facts")


def _count_of_rest(items: list[Any], top: int, plural_noun: str) -> Iterator[str]:
    """Yield a line that counts the items beyond the first `top`, if there are any."""
    if len(items) > top:
        rest = counted(len(items) - top, f"more {plural_noun}")
        yield f"  ... and {rest}. To list them, add --top {len(items)}."
