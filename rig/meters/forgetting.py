"""What a policy made the agent lose. It is worked out after the attempt, outside its time."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from rig.policies.history import Action, Message
from rig.record.views import Seen

REFETCH_LINES, REFETCH_SHARE = 5, 0.8
RUN = re.compile(r"[\w./-]+")
SEPARATORS = str.maketrans("./-", "   ")
# A path; a name with an underscore, an inner capital or a digit; a number of three digits or more.
FACT = re.compile(r"\w/\.?\w|^(?=\w{3})\w*?(?:[^\W_]_|_[^\W_]|[a-z][A-Z]|\d)")


@lru_cache(maxsize=1024)
def _terms(text: str) -> frozenset[str]:
    runs = set(RUN.findall(text))
    paths = (run.strip("./-") for run in runs if "/" in run)
    return frozenset([*paths, *" ".join(runs).translate(SEPARATORS).split()])


@lru_cache(maxsize=1024)
def _typed(text: str) -> frozenset[str]:
    return frozenset(filter(FACT.search, _terms(text)))


def _text(message: Message, reasoning: bool = True) -> str:
    if message["role"] != "assistant":
        return str(message["content"])
    parts = [message["content"], (reasoning and message.get("reasoning")) or ""]
    calls = (call["function"]["arguments"] for call in message.get("tool_calls") or ())
    return "\n".join([*parts, *(re.sub(r"\\[nrt]", " ", arguments) for arguments in calls)])


def facts(
    history: list[Message], actions: Mapping[int, Action], calls: Sequence[Seen]
) -> tuple[int, list[dict[str, Any]]]:
    """How many facts the agent used, and those that were not in the prompt when it first did.

    A fact first appeared in an observation, and the agent later typed it.
    """
    numbered = [(n, call) for n, call in enumerate(calls, 1) if call.history and call.prompt]
    typed = [
        _typed(_text(call.reply, False)) if call.reply else frozenset() for _, call in numbered
    ]
    unseen = set().union(*typed)
    sources: dict[str, int] = {}
    used, lost, read = 0, [], 0
    for turn, (number, call) in enumerate(numbered):
        for i in range(read, read := call.history or 0):
            first = unseen & _terms(_text(history[i]))
            unseen -= first
            if i in actions:
                sources.update(dict.fromkeys(first, i))
        for fact in sorted(typed[turn] & sources.keys()):
            source, used = sources.pop(fact), used + 1
            if not _visible(fact, history[source], call):
                dropped = number
                for earlier_number, earlier in reversed(numbered[:turn]):
                    if (earlier.history or 0) <= source or _visible(fact, history[source], earlier):
                        break
                    dropped = earlier_number
                lost.append({"fact": fact, "message": source, "dropped": dropped, "used": number})
    return used, lost


def _visible(fact: str, source: Message, call: Seen) -> bool:
    prompt = call.prompt or []
    if source in prompt:
        return True
    for message in prompt:
        if fact in (text := message["content"]) and fact in _terms(text):
            return True
        if fact in (text := message.get("reasoning") or "") and fact in _terms(text):
            return True
    return False


def repeated_commands(actions: Mapping[int, Action]) -> int:
    return len(actions) - len({action.command.strip() for action in actions.values()})


def refetches(actions: Mapping[int, Action], calls: Sequence[Seen]) -> int:
    """Outputs that mostly repeat lines which the agent had been given, and could no longer see."""
    count, given = 0, set[str]()
    for index, action in sorted(actions.items()):
        lines = {line.strip() for line in action.output.splitlines()} - {""}
        asked = [call for call in calls if call.history and call.history <= index]
        if len(lines) >= REFETCH_LINES and asked:
            visible = "\n".join(message["content"] for message in asked[-1].prompt or ())
            hidden = [line for line in lines & given if line not in visible]
            count += len(hidden) >= REFETCH_SHARE * len(lines)
        given |= lines
    return count
