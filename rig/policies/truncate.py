from itertools import pairwise

from rig.core.messages import Message
from rig.policies.edits import at_least
from rig.policies.history import History


def truncate(history: History, budget: int = 16_000) -> list[Message]:
    """Drop the oldest turns until `budget` tokens are left. The task and the last turn stay."""
    at_least(1, budget=budget)
    if not (turns := history.turns):
        return history
    sizes = [history.tokens(message) for message in history]
    total, start = sum(sizes), turns[0]
    for oldest, following in pairwise(turns):
        if total <= budget:
            break
        total, start = total - sum(sizes[oldest:following]), following
    return history[: turns[0]] + history[start:]
