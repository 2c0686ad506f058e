"""Reads a server's stream of events as it arrives, for an engine and for the proxy alike."""

import json
from collections.abc import Iterator

from rig.core.clock import now_s
from rig.wire.parts import Json

# In Anthropic's streams and in those of Responses, the events that carry a token.
TOKEN_EVENTS = ("content_block_delta", ".delta", "response.output_item.done")


class Stream:
    def __init__(self, start_s: float, opens_with_token: bool = False) -> None:
        """An engine `opens_with_token`: its first choice comes when it has computed one, even if a
        parser holds the text back. A gateway may open its stream before anything is computed."""
        self.events: list[Json] = []
        self.done = False
        """Whether the server has marked its end."""
        self.first_token_s: float | None = None
        self.last_heard_s = self._start_s = start_s
        """When the model last said something. A keep-alive does not count."""
        self._opens_with_token, self._rest, self._data = opens_with_token, b"", b""

    def add(self, chunk: bytes) -> None:
        """Raises ValueError for an event that is not JSON. End with a blank line."""
        arrived_s = now_s()
        *lines, self._rest = (self._rest + chunk).split(b"\n")
        for event in self._events_in(lines):
            self.events.append(event)
            if token := _carries_token(event):
                self.last_heard_s = arrived_s
            if self.first_token_s is None and (
                token or (self._opens_with_token and event.get("choices"))
            ):
                self.first_token_s = arrived_s - self._start_s

    def _events_in(self, lines: list[bytes]) -> Iterator[Json]:
        """An event's data may take several lines. It is passed on as soon as it is whole."""
        for line in lines:
            self._data += line[5:].strip() if line.startswith(b"data:") else b""
            if self._data == b"[DONE]":
                self.done, self._data = True, b""
            try:
                event = json.loads(self._data) if self._data else None
            except ValueError:
                if not line.strip():
                    raise
            else:
                self._data = b""
                yield from filter(None, [event])


def _carries_token(event: Json) -> bool:
    for choice in event.get("choices") or ():
        said = [value for key, value in (choice.get("delta") or {}).items() if key != "role"]
        if any([*said, choice.get("text"), choice.get("token_ids")]):
            return True
    return str(event.get("type")).endswith(TOKEN_EVENTS)
