"""Words what is particular to a server of the user's own: its settings, causes and remedies."""

from collections.abc import Iterator
from typing import Any

from rig.core.grammar import counted
from rig.core.servers import LLAMA_CPP, LM_STUDIO, OLLAMA, SGLANG, VLLM
from rig.losses.causes import CUT, POLICY, PROVIDER
from rig.losses.evidence import CallEvidence
from rig.losses.open_servers import was_cut, whole_tokens
from rig.losses.waiting import Wait

Json = dict[str, Any]
USUAL_PORTS = {LLAMA_CPP: 8080, LM_STUDIO: 1234, OLLAMA: 11434, SGLANG: 30000, VLLM: 8000}
DECIMALS_BELOW_S = 10
PROVIDER_IN_FULL = "a miss by the provider alone, with no cause on your side"


def about_server(bill: Json) -> Iterator[str]:
    """Yield what each server told of itself, and then whether it cut any prompt.

    A cut comes first in the answer, since it harms the agent's work and not only its speed.
    """
    for server in bill["servers"]:
        if settings := list(_settings(server)):
            name = " ".join(filter(None, [server["name"], server["version"]]))
            yield f"The server is {name}, with {', '.join(settings)}."
    cut = bill["cut_prompts"]
    if not cut:
        return
    opening = "Most likely the" if cut["likeliest"] else "The"
    yield (
        f"{opening} server cut the prompt in {counted(cut['calls'], 'calls')}, without an error. "
        f"The longest had about {cut['most_sent_tokens']:,} tokens, and the model never saw more "
        f"than {cut['most_counted_tokens']:,}."
    )
    is_listed_below = any(cause["remedies"] == cut["remedies"] for cause in bill["causes"])
    if not is_listed_below:
        yield from remedy_lines(cut["remedies"])
        if cut["likeliest"]:
            yield how_to_settle(bill)
    yield ""


def _settings(server: Json) -> Iterator[str]:
    if server["context_tokens"]:
        yield f"a context window of {server['context_tokens']:,} tokens"
    if server["slots"]:
        yield counted(server["slots"], "slots")
    if server["caching"] is False:
        yield "prefix caching off"
    elif server["cache_tokens"]:
        yield f"a cache of {server['cache_tokens']:,} tokens"


def about_unknown_hits(bill: Json) -> Iterator[str]:
    """Yield what can and cannot be told of calls for which the server reported no hits."""
    without_hits = bill["without_hits"]
    if not without_hits:
        return
    yield (
        f"The server reported no hits for {counted(without_hits['calls'], 'calls')}, so what its "
        "cache lost there is unknown. It may be off, or other requests may have emptied it."
    )
    others = [cause for cause in without_hits["causes"] if cause["cause"] != CUT]
    if others:
        yield "The prompts alone show these losses:"
    for cause in others:
        yield f"  {named(cause['cause'], cause['likeliest'])} ({counted(cause['calls'], 'calls')})"
        yield from remedy_lines(cause["remedies"])
    if not bill["calls"]:
        yield "The figures below are predicted for a cache that loses nothing by itself."
    yield ""


def about_coarse_blocks(bill: Json) -> Iterator[str]:
    """Yield what rounding cost, if the server's blocks are large."""
    if blocks := bill["coarse_blocks"]:
        yield (
            f"The server rounds each hit down to blocks of {blocks['block_tokens']:,} tokens, "
            f"which cost {blocks['tokens']:,} tokens in {counted(blocks['calls'], 'calls')}."
        )
        yield from remedy_lines(blocks["remedies"])


def remedy_lines(remedies: list[Json]) -> Iterator[str]:
    """Yield a line for each remedy. A setting ends its line, so that it can be copied whole."""
    for remedy in remedies:
        opening = f"Remedy for {remedy['where']}:" if remedy["where"] else "Remedy:"
        if remedy["setting"]:
            yield f"    {opening} {remedy['setting']}"
            if remedy["advice"]:
                yield f"      {remedy['advice']}"
        else:
            yield f"    {opening} {remedy['advice']}"


def how_to_settle(bill: Json) -> str:
    """Return the one command that settles what an agent's log leaves open."""
    names = [server["name"] for server in bill["servers"]]
    url = f"http://127.0.0.1:{USUAL_PORTS[names[0]]}" if names else "YOUR_SERVERS_URL"
    return (
        "An agent's log does not show what was sent. To be sure, point the agent at this proxy:\n"
        f"    rig proxy --upstream {url}"
    )


def named(cause: str, is_guess: bool) -> str:
    """Return a cause, marked if it is only the likeliest."""
    name = PROVIDER_IN_FULL if cause == PROVIDER else cause
    return f"most likely: {name}" if is_guess else name


def waiting(seconds: float, is_estimate: bool) -> str:
    """Return seconds of waiting, marked if they are an estimate."""
    text = f"{seconds:.2g} s" if seconds < DECIMALS_BELOW_S else f"{seconds:,.0f} s"
    return f"about {text}" if is_estimate else text


def lost_hit_line(evidence: CallEvidence, wait: Wait | None) -> str | None:
    """Return the proxy's line on a call that has just ended, or None if it lost nothing."""
    call = f"Call {evidence.call.call} of {evidence.call.task}"
    if evidence.has_break:
        time = f" ({waiting(*wait)})" if wait else ""
        cause = "; and ".join(named(loss.cause, loss.is_guess) for loss in evidence.losses)
        is_expected = all(loss.cause == POLICY for loss in evidence.losses)
        ending = ", as expected." if is_expected else "."
        return f"{call} lost {evidence.lost:,} cached tokens{time}: {cause}{ending}"
    if was_cut(evidence):
        return (
            f"{call} was cut by the server to {evidence.prompt:,} tokens, of about "
            f"{whole_tokens(evidence):,}. Its context window is too small."
        )
    if evidence.suspected_cause:
        cause = evidence.suspected_cause
        return f"{call} lost its cache (tokens and time unknown): {cause}."
    return None
