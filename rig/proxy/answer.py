"""Reads a server's answer for the record, from a copy of the bytes that went to the client."""

import json
import re
from collections.abc import Iterator

import httpx

from rig.core.clock import now_s
from rig.core.errors import WRONG_SHAPE
from rig.proxy.recorder import Passage
from rig.proxy.routes import Route
from rig.wire.anthropic import DROPPED
from rig.wire.parts import Json

MOST_BYTES = 64_000_000
# Servers open a stream before they have computed anything, so only these events mean a token.
TOKEN = re.compile(
    rb'content_block_delta|"response\.\w+\.delta"|response\.output_item\.done|"tool_calls": ?\[ ?\{'
    rb'|"(?:content|reasoning|reasoning_content)": ?"[^"]'
)
DONE = re.compile(rb"^data: ?\[DONE\]", re.MULTILINE)
CUT_OFF = "the stream stopped before its end"
UNREAD = "a response could not be read, so its counts are unknown"


class Answer:
    def __init__(self, route: Route, passage: Passage, response: httpx.Response) -> None:
        self._wire, self._readable = route
        self._passage, self._response = passage, response
        self._streamed = "text/event-stream" in response.headers.get("content-type", "")
        self._data = bytearray()

    def add(self, chunk: bytes) -> None:
        if len(self._data) <= MOST_BYTES:
            self._data += chunk
        passage = self._passage
        if self._streamed and passage.first_token_s is None and TOKEN.search(chunk):
            passage.first_token_s = now_s() - passage.start_s

    def read(self) -> None:
        passage, status = self._passage, self._response.status_code
        if status >= 300:
            passage.error = f"HTTP {status}"
            return
        try:
            data = httpx.Response(200, headers=self._response.headers, content=bytes(self._data))
            whole = self._wire.assembled(_events(data.content)) if self._streamed else data.json()
            passage.usage, passage.reply = self._wire.usage(whole), self._wire.reply(whole, None)
            passage.answer_id, passage.model = whole.get("id"), passage.model or whole.get("model")
            changes = whole.get(DROPPED) or ()
            passage.dropped = [each for each in changes if each["type"] == "thinking_dropped"]
            if whole.get("error"):
                passage.error = "the server ended its answer with an error"
            elif self._streamed and (whole.get("ended") or DONE.search(data.content)):
                passage.error = None  # a client may hang up as soon as it has read the end
            elif self._streamed and self._readable:
                passage.error = passage.error or CUT_OFF
        except (*WRONG_SHAPE, httpx.DecodingError):
            if not passage.error:
                passage.flags.append(UNREAD)


def _events(stream: bytes) -> Iterator[Json]:
    for event in re.split(rb"\r?\n\r?\n", stream):
        lines = (line[5:] for line in event.splitlines() if line.startswith(b"data:"))
        if (data := b"\n".join(lines).strip()) not in (b"", b"[DONE]"):
            yield json.loads(data)
