from rig.policies.edits import at_least
from rig.policies.history import History, Message


def short(history: History, limit: int = 40) -> list[Message]:
    at_least(1, limit=limit)
    messages = list(history)
    for i in history.observations[:-1]:
        messages[i] = {**messages[i], "content": messages[i]["content"][:limit]}
    return messages
