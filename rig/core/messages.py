"""Messages in OpenAI's form."""

from dataclasses import dataclass, field
from typing import Any

Message = dict[str, Any]
Tools = list[dict[str, Any]] | None


@dataclass(frozen=True)
class Action:
    """The command behind an observation."""

    command: str
    exit_status: int | None
    output: str
    """What it printed, before the agent's template wrapped or shortened it."""


def copy_message(message: Message) -> Message:
    # As deep as a message goes. copy.deepcopy would take milliseconds on a long history.
    copy = dict(message)
    if copy.get("tool_calls"):
        copy["tool_calls"] = [{**c, "function": dict(c["function"])} for c in copy["tool_calls"]]
    return copy


@dataclass(frozen=True)
class Request:
    """One line of a request log: either messages or token ids."""

    messages: list[Message] | None = None
    tools: Tools = None
    prompt_ids: list[int] | None = None
    output_ids: list[int] | None = None
    salt: str | None = None
    pause_s: float | None = field(default=None, repr=False)  # the repr is in stored fingerprints


@dataclass(frozen=True)
class LastCall:
    """What a policy is told of the agent's previous call. What is unknown is None."""

    prompt_tokens: int | None
    cached_tokens: int | None
    seconds_since: float
