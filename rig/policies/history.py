"""What a policy is given."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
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


class History(list[Message]):
    """An attempt's messages so far, in OpenAI's form. It is a copy, which a policy may change.

    Attributes:
        observations: the indexes of the tool results, oldest first. The task is never one.
        actions: the command behind each observation, by the same indexes.
        state: a dict that lasts for this attempt and no longer.
        preload: the retrieved code that ends the task's message, or "".
    """

    def __init__(
        self,
        messages: Iterable[Message],
        actions: Mapping[int, Action],
        count_tokens: Callable[[Message], int],
        state: dict[str, Any] | None = None,
        preload: str = "",
    ) -> None:
        super().__init__(copy_message(message) for message in messages)
        self.observations = sorted(actions)
        self.actions = dict(actions)
        self.state = {} if state is None else state
        self.preload = preload
        self._count_tokens = count_tokens

    def tokens(self, message: Message) -> int:
        """The tokens of a message's text, reasoning and tool calls, without the template's own."""
        return self._count_tokens(message)


def copy_message(message: Message) -> Message:
    # As deep as a message goes. copy.deepcopy would take milliseconds on a long history.
    copy = dict(message)
    if "tool_calls" in copy:
        copy["tool_calls"] = [{**c, "function": dict(c["function"])} for c in copy["tool_calls"]]
    return copy
