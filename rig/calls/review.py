"""What is worked out about an attempt after it has ended, outside its measured time."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from rig.calls.conversation import Conversation
from rig.calls.forgetting import Facts, refetches, repeated_commands
from rig.calls.sender import Sender
from rig.core.errors import BadInput
from rig.tokens.tokenizer import Tokenizer


@dataclass
class TaskMemory:
    """What is slow to work out about a task's text. A prediction's arms share it."""

    tokenizer: Tokenizer
    facts: Facts | None = None


def review(conversation: Conversation, sender: Sender, memory: TaskMemory) -> dict[str, Any]:
    """The fields of the attempt's line that say what was forgotten."""
    history, actions, exchanges = conversation.history, conversation.actions, conversation.exchanges
    found: dict[str, Any] = {}
    if sender.source == "measured":
        found["repeated_commands"] = repeated_commands(actions)
        found["refetches"] = refetches(actions, exchanges)
    elif history:
        if memory.facts is None or memory.facts.history != history:
            memory.facts = Facts(history, actions, exchanges)
        found["used_facts"] = len(memory.facts.uses)
        found["lost_facts"] = memory.facts.lost(exchanges)
    with suppress(BadInput):  # an attached server may have a template that the rig lacks
        if history and sender.calls and not sender.calls[-1].error:
            found["history_tokens"] = len(memory.tokenizer.prompt_ids(history, exchanges[-1].tools))
    return found
