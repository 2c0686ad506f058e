"""Reads a server's answer for the record, from a copy of the bytes that went to the client."""

import json
import re
from collections.abc import Iterator

import httpx

from rig.core.clock import now_s
from rig.core.errors import WRONG_SHAPE
from rig.proxy.recorder import Passage
from rig.wire.base import Wire
from rig.wire.parts import Json

MOST_BYTES = 64_000_000
# Servers open a stream before they have computed anything, so only these events mean a token.
TOKEN = re.compile(
    rb'content_block_delta|"response\.\w+\.delta"|response\.output_item\.done|"tool_calls": ?\[ ?\{'
    rb'|"(?:content|reasoning|reasoning_content)": ?"[^"]'
)
# A client may hang up as soon as it has read the last event.
LAST_EVENT = re.compile(
    rb'^data: ?\[DONE\]|"message_stop"|"response\.(in)?completed?"', re.MULTILINE
)
UNREAD = "a response could not be read, so its counts are unknown"


class Answer:
    def __init__(self, wire: Wire, passage: Passage, response: httpx.Response) -> None:
        self._wire, self._passage, self._response = wire, passage, response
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
            if self._streamed and LAST_EVENT.search(data.content):
                passage.error = None
            whole = self._wire.assembled(_events(data.content)) if self._streamed else data.json()
            passage.usage, passage.reply = self._wire.usage(whole), self._wire.reply(whole, None)
            if whole.get("error"):
                passage.error = "the server ended its answer with an error"
        except (*WRONG_SHAPE, httpx.DecodingError):
            passage.flags += [UNREAD] * (not passage.error)


def _events(stream: bytes) -> Iterator[Json]:
    for event in re.split(rb"\r?\n\r?\n", stream):
        lines = (line[5:] for line in event.splitlines() if line.startswith(b"data:"))
        if (data := b"\n".join(lines).strip()) not in (b"", b"[DONE]"):
            yield json.loads(data)
