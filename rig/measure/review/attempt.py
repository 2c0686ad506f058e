"""What a policy made the agent forget in an attempt, as fields of its line."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from rig.core.errors import BadInput
from rig.measure.call.branches import Conversations
from rig.measure.review.forgetting import Facts, refetches, repeated_commands
from rig.tokens.tokenizer import Tokenizer


@dataclass
class TaskMemory:
    """What is slow to work out about a task's text. A prediction's arms share it."""

    tokenizer: Tokenizer
    facts: dict[str, Facts] = field(default_factory=dict)
    """By conversation."""


def review(conversations: Conversations, memory: TaskMemory) -> dict[str, Any]:
    """The fields of the attempt's line that say what was forgotten."""
    found: dict[str, Any] = {}
    sender = conversations.sender
    # A conversation that a policy started has another policy. If it was kept, its turns are here.
    family = [c for c in conversations if c.history and c.view.policy is conversations.policy]
    if sender.source == "measured":
        found["repeated_commands"] = sum(repeated_commands(each.actions) for each in family)
        found["refetches"] = sum(refetches(each.actions, each.own_exchanges) for each in family)
    elif family:
        found |= {"used_facts": 0, "lost_facts": []}
        fidelity = Counter[str]()
        for each in family:
            exchanges, facts = each.own_exchanges, memory.facts.get(each.name)
            if facts is None or facts.history != each.history:
                facts = memory.facts[each.name] = Facts(each.history, each.actions, exchanges)
            found["used_facts"] += len(facts.uses)
            found["lost_facts"] += facts.lost(exchanges)
            fidelity.update(facts.fidelity.under(exchanges))
        found["fidelity"] = dict(fidelity)
        if memory.tokenizer.keeps_thinking:
            thoughts = (text for each in family if each.thinking for text in each.thinking.texts)
            found["lost_thinking_tokens"] = sum(map(len, map(memory.tokenizer.encode, thoughts)))
    with suppress(BadInput):  # an attached server may have a template that the rig lacks
        if len(conversations) == len(family) == 1 and sender.calls and not sender.calls[-1].error:
            whole = memory.tokenizer.prompt_ids(family[0].history, family[0].tools)
            found["history_tokens"] = len(whole)
    return found
