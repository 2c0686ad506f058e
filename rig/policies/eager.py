from rig.policies.history import History, Message


def eager(history: History) -> list[Message]:
    """Show the whole history."""
    return history
