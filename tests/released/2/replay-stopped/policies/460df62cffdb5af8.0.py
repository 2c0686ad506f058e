from rig.core.messages import Message
from rig.policies.history import History


def eager(history: History) -> list[Message]:
    """Show the whole history."""
    return history
