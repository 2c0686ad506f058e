"""Some logs say that a count was zero by leaving it out. The model's other calls show that."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from rig.core.messages import Request, Usage
from rig.logs.trace import Trace, Turn
from rig.wire.providers import rules_of

Hits = dict[str | None, Counter[int]]
"""For each model, how often each cached count is given."""


def fill_in_zeros(traces: Sequence[Trace]) -> None:
    everywhere = _hits(traces)
    for trace in traces:
        hits = _hits([trace])
        for _, turn in trace.calls():
            turn.usage = _filled(turn, hits, everywhere)
        for i, request in enumerate(trace.requests):
            if (usage := _filled(request, hits, everywhere)) is not request.usage:
                trace.requests[i] = replace(request, usage=usage)


def _hits(traces: Sequence[Trace]) -> Hits:
    found: Hits = defaultdict(Counter)
    for trace in traces:
        calls: list[Turn | Request] = [*(turn for _, turn in trace.calls()), *trace.requests]
        for call in calls:
            if call.usage and call.usage.cached_tokens is not None:
                found[call.model][call.usage.cached_tokens] += 1
    return found


def _filled(call: Turn | Request, own: Hits, everywhere: Hits) -> Usage | None:
    if not (usage := call.usage) or usage.written_tokens is not None:
        return usage
    if rules_of(call.model).provider == "Anthropic":  # it stores only what it is asked to
        never_asked = len(own[call.model]) == 1 and own[call.model][0] > 1
        return replace(usage, written_tokens=0) if never_asked else usage
    hits = own[call.model] or everywhere[call.model]
    missed = usage.claimed_cached is None and hits and 0 not in hits
    return replace(usage, cached_tokens=0) if missed else usage
