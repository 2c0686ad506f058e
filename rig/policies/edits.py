"""Small edits that several policies make."""

import re
from collections.abc import Iterable
from functools import lru_cache

from rig.core.messages import Message
from rig.policies.history import History

COMMAND_BLOCK = re.compile(r"\n*```(mswea_bash_command|bash)\s*\n.*?\n```", re.DOTALL)


def at_least(least: float, **settings: float) -> None:
    for name, value in settings.items():
        if not value >= least:
            raise ValueError(f"{name} must be at least {least}")


@lru_cache(maxsize=1024)
def _marker(text: str) -> str:
    return f"Old environment output: ({len(text.splitlines())} lines omitted)"


def masked(message: Message) -> Message:
    return {**message, "content": _marker(message["content"])}


def with_masked(history: History, indexes: Iterable[int]) -> list[Message]:
    messages = list(history)
    for i in indexes:
        messages[i] = masked(messages[i])
    return messages


def prose_and_command(message: Message) -> tuple[str, str]:
    """A text action lives in the reply's text, and must outlive any cut to its prose."""
    text = message["content"]
    block = None if message.get("tool_calls") else COMMAND_BLOCK.search(text)
    return (text[: block.start()] + text[block.end() :], block[0]) if block else (text, "")
