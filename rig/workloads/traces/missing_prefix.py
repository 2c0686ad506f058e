"""Many logs lack the system prompt and the tools, which can be most of every prompt."""

from rig.core.messages import rough_tokens
from rig.workloads.traces.trace import Trace

LEAST_TOKENS = 1000  # less is within the error of the estimate
ESTIMATED = (
    "trajectories that lack their system prompt or tools, whose size was estimated from the "
    "provider's count for the first call, and filled with stand-in text"
)


def fill_prefix(trace: Trace) -> int:
    """Put in a system prompt of the size that is missing, and give its tokens."""
    first = trace.turns[0] if trace.turns else None
    if not first or not first.usage:
        return 0
    has_system = trace.messages[0]["role"] == "system"
    calls_tools = any((turn.reply or {}).get("tool_calls") for turn in trace.turns)
    if has_system and (trace.tools or not calls_tools):
        return 0
    known = sum(map(rough_tokens, trace.messages[: first.history])) + len(str(trace.tools)) // 4
    missing = first.usage.prompt_tokens - known
    if missing < max(LEAST_TOKENS, known / 2):
        return 0
    # Each word is one token. A sub-agent has another system prompt than its parent.
    filler = (" or" if trace.parent else " and") * missing
    if has_system:
        trace.messages[0] = {"role": "system", "content": filler + trace.messages[0]["content"]}
        return missing
    trace.messages.insert(0, {"role": "system", "content": filler})
    trace.actions = {i + 1: action for i, action in trace.actions.items()}
    for turn in trace.turns:
        turn.history += 1
    return missing
