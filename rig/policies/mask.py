from rig.policies.history import History, Message


def mask(history: History, keep: int = 5, every: int = 1) -> list[Message]:
    """Replace all observations but the last `keep` with a marker, every `every` observations."""
    if keep < 1 or every < 1:
        raise ValueError("keep and every must be at least 1")
    # SWE-agent's rule, which counts the task as observation 0 and never masks it.
    counted = len(history.observations) + 1
    masked = max(0, counted // every * every - keep - 1)
    messages = list(history)
    for i in history.observations[:masked]:
        lines = len(messages[i]["content"].splitlines())
        messages[i] = {**messages[i], "content": f"Old environment output: ({lines} lines omitted)"}
    return messages
