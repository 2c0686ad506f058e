"""What a policy is given."""

from collections.abc import Iterable, Mapping
from typing import Any, Protocol

from rig.core.messages import Action, LastCall, Message


class Services(Protocol):
    """What stands behind a history's methods, in the rig or in someone else's agent."""

    def tokens(self, message: Message) -> int: ...

    def shorten(self, text: str, share: float) -> str: ...

    def ask(self, messages: list[Message], max_tokens: int) -> str: ...

    def save(self, name: str, text: str) -> str: ...


class History(list[Message]):
    """An attempt's messages so far, in OpenAI's form. It is a copy, which a policy may change.

    Attributes:
        observations: the indexes of the tool results, oldest first. The task is never one.
        actions: the command behind each observation, by the same indexes.
        state: a dict that lasts for this attempt and no longer.
        preload: the retrieved code that ends the task's message, or "".
        last_call: the previous call's tokens and hits, and the seconds since. None at first.
    """

    def __init__(
        self,
        messages: Iterable[Message],
        actions: Mapping[int, Action],
        services: Services,
        state: dict[Any, Any],
        preload: str = "",
        origins: list[int] | None = None,
    ) -> None:
        super().__init__(messages)
        self.observations = sorted(actions)
        self.actions = dict(actions)
        self.state = state
        self.preload = preload
        self.last_call: LastCall | None = None
        self._services = services
        self._origins = origins

    @property
    def turns(self) -> list[int]:
        """The indexes of the assistant's messages, each of which begins a turn."""
        return [i for i, message in enumerate(self) if message["role"] == "assistant"]

    def origin(self, index: int) -> int:
        """A message's index in the whole history. It differs only later in a chain of policies."""
        return self._origins[index] if self._origins else index

    def tokens(self, message: Message) -> int:
        """The tokens of a message's text, reasoning and tool calls, without the template's own."""
        return self._services.tokens(message)

    def shorten(self, text: str, share: float) -> str:
        """The first `share` of a text's tokens."""
        return self._services.shorten(text, share)

    def ask(self, messages: list[Message], max_tokens: int) -> str:
        """A model call, charged to the policy. With fixed turns, `max_tokens` tokens of filler."""
        return self._services.ask(messages, max_tokens)

    def save(self, name: str, text: str) -> str:
        """Write a file that the agent can read and no patch can hold, and give its path."""
        return self._services.save(name, text)
