from rig.core.messages import Message
from rig.policies.edits import at_least, with_masked
from rig.policies.history import History


def mask(history: History, keep: int = 5, every: int = 1) -> list[Message]:
    """Replace all observations but the last `keep` with a marker, in steps of `every`."""
    at_least(1, keep=keep, every=every)
    # SWE-agent's rule, which counts the task as observation 0 and never masks it.
    counted = len(history.observations) + 1
    return with_masked(history, history.observations[: max(0, counted // every * every - keep - 1)])
