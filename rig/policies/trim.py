from rig.core.messages import Message
from rig.policies.edits import at_least
from rig.policies.history import History


def trim(history: History, head: int = 1000, tail: int = 1000) -> list[Message]:
    """Cut each observation to its first `head` and last `tail` characters, as it enters."""
    at_least(0, head=head, tail=tail)
    messages = list(history)
    for i in history.observations:
        text = messages[i]["content"]
        cut = len(text) - head - tail
        note = f"\n[{cut} characters omitted]\n"
        if cut > len(note):
            messages[i] = {**messages[i], "content": text[:head] + note + text[head + cut :]}
    return messages
