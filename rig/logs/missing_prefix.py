"""Estimates the system prompt and tools that a log lacks, and puts filler in their place."""

from rig.logs.trace import Trace

# A first prompt lacks text only if its count exceeds the logged text by this many tokens, and by
# this share of that text. Less is within the error of the estimate.
MIN_MISSING_TOKENS = 1000
MIN_MISSING_SHARE = 0.5


def missing_prefix_tokens(trace: Trace) -> int:
    """Estimates the tokens of the system prompt and tools that a log lacks, or returns 0."""
    first = trace.turns[0] if trace.turns else None
    if not first or not first.usage:
        return 0
    has_system_prompt = trace.messages[0]["role"] == "system"
    calls_tools = any(turn.reply and turn.reply.get("tool_calls") for turn in trace.turns)
    lacks_tools = calls_tools and not trace.tools
    if has_system_prompt and not lacks_tools:
        return 0
    logged_tokens = trace.logged_tokens(first)
    missing_tokens = first.usage.prompt_tokens - logged_tokens
    if missing_tokens < max(MIN_MISSING_TOKENS, MIN_MISSING_SHARE * logged_tokens):
        return 0
    return missing_tokens


def add_stand_in_prefix(trace: Trace, tokens: int) -> None:
    """Puts tokens of filler before the system prompt, or in the place of a missing one."""
    # Each word is one token. A sub-agent has another system prompt than its parent.
    word = " or" if trace.parent else " and"
    filler = word * tokens
    if trace.messages[0]["role"] == "system":
        trace.messages[0] = {"role": "system", "content": filler + trace.messages[0]["content"]}
        return
    trace.messages.insert(0, {"role": "system", "content": filler})
    trace.actions = {i + 1: action for i, action in trace.actions.items()}
    for turn in trace.turns:
        turn.history += 1
