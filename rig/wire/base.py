"""What a form must provide, and how a policy's edits find their way back into a body."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from rig.core.messages import Message, Tools, Usage
from rig.wire.parts import Gaps, Json

SOURCE = "_source"  # a message's place in the body. It follows the message through a policy


@dataclass
class Piece:
    """One of the rig's messages, and what it stands for in the body."""

    message: Message
    raw: Any
    failed: bool = False
    """For a tool's result that is marked as an error."""
    holder: Json | None = None
    """Where one of the body's messages holds several pieces, that message."""
    others: Json = field(default_factory=dict)
    """Fields that the rig does not know, and shows to a policy as they are."""


class Wire(ABC):
    key = "messages"
    """The body's field that holds the conversation."""
    signs_thinking = True

    @abstractmethod
    def pieces(self, body: Json, gaps: Gaps) -> list[Piece]: ...

    @abstractmethod
    def edited(self, piece: Piece, message: Message) -> Piece:
        """The piece with a policy's changes, and everything else as it was."""

    @abstractmethod
    def written(self, message: Message) -> Piece:
        """A message that a policy made."""

    @abstractmethod
    def joined(self, body: Json, pieces: list[Piece]) -> Json:
        """The body with these pieces in the place of its own."""

    @abstractmethod
    def read_tool(self, tool: Json) -> Json: ...

    @abstractmethod
    def write_tool(self, tool: Json) -> Json: ...

    @abstractmethod
    def reply(self, response: Json, gaps: Gaps) -> Message | None: ...

    @abstractmethod
    def usage(self, response: Json) -> Usage | None: ...

    @abstractmethod
    def assembled(self, events: Iterable[Json]) -> Json:
        """The response that a stream's events add up to."""

    @abstractmethod
    def question(self, body: Json, max_tokens: int) -> Json:
        """The same request, to be answered at once and in prose."""

    def tools(self, body: Json) -> Tools:
        return [self.read_tool(tool) for tool in body.get("tools") or ()] or None


class Parsed:
    """A request's body, as a policy sees it."""

    def __init__(self, wire: Wire, body: Json) -> None:
        self.wire, self.body = wire, body
        self.pieces = wire.pieces(body, None)
        self.tools = wire.tools(body)
        self.messages = [
            {**piece.others, **piece.message, SOURCE: i} for i, piece in enumerate(self.pieces)
        ]

    def rewritten(self, shown: list[Message], tools: Tools) -> Json:
        """The body that says `shown`. It is the very same object if nothing has changed."""
        body = self.body
        if shown != self.messages:
            body = self.wire.joined(body, list(self._pieces(shown)))
        if tools != self.tools:
            body = body | {"tools": list(map(self._tool, tools or ()))}
        return body

    def _tool(self, tool: Json) -> Json:
        for old, raw in zip(self.tools or (), self.body.get("tools") or (), strict=True):
            if old == tool:
                return dict(raw)
            if "function" in old and old["function"]["name"] == tool["function"]["name"]:
                if raw.get("type", "function") != "function" and "input_schema" not in raw:
                    return dict(raw)  # the provider's own, which no plain function can stand for
                return self.wire.write_tool(tool) | {
                    k: raw[k] for k in raw.keys() & {"cache_control"}
                }
        return self.wire.write_tool(tool)

    def _pieces(self, shown: list[Message]) -> Iterator[Piece]:
        replies = (i for i, message in enumerate(self.messages) if message["role"] == "assistant")
        last_reply, reached = max(replies, default=None), 0
        for each in shown:
            if (place := each.get(SOURCE)) is not None and each == self.messages[place]:
                reached = place + 1
                yield self.pieces[place]
                continue
            message = {key: value for key, value in each.items() if key != SOURCE}
            if place is None:  # built anew, but perhaps from one of the body's
                later = range(reached, len(self.messages))
                place = next((i for i in later if _alike(self.messages[i], message)), None)
            if place is None or message["role"] != self.messages[place]["role"]:
                yield self.wire.written(message)
                continue
            piece, reached = self.pieces[place], place + 1
            if place == last_reply and self.wire.signs_thinking and "reasoning" in piece.message:
                message["reasoning"] = piece.message["reasoning"]  # a provider needs it back
            unchanged = message in (piece.others | piece.message, piece.message)
            yield piece if unchanged else self.wire.edited(piece, message)


def _alike(old: Message, new: Message) -> bool:
    def identity(message: Message) -> object:
        calls = [call["id"] for call in message.get("tool_calls") or ()]
        return message["role"], message.get("tool_call_id") or calls or message["content"]

    return identity(old) == identity(new)
