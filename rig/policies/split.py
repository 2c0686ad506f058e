from rig.core.messages import Message
from rig.policies.edits import at_least
from rig.policies.history import History
from rig.policies.summary import HAND_OVER


def split(history: History, every: int = 10, length: int = 500) -> list[Message]:
    """After `every` calls, begin a new conversation with the task and the old one's handover."""
    at_least(1, every=every, length=length)
    state, turns = history.state, history.turns
    first = min(turns, default=len(history))
    since = [i for i in range(first, len(history)) if history.origin(i) > state.get("upto", 0)]
    now = [*history[:first], *state.get("notes", []), *(history[i] for i in since)]
    made = len(set(turns).intersection(since))
    if made < state.get("due", every):
        return now
    text = history.ask([*now, {"role": "user", "content": HAND_OVER}], length)
    if not text.strip():  # the conversation goes on, and the model is asked again later
        state["due"] = made + every
        return now
    notes = [{"role": "user", "content": f"Notes on the work so far:\n{text}"}]
    if history[-1]["role"] == "user" and len(history) - 1 not in history.actions:
        notes.append(history[-1])  # a person's request, which is still to be answered
    state.update(notes=notes, upto=history.origin(len(history) - 1), due=every)
    history.new_conversation()
    return [*history[:first], *notes]
