"""The text that a proxy recorded."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from rig.core.messages import MAIN, Request, Usage
from rig.record.reader import read_lines
from rig.record.schema import Call, Relayed
from rig.record.views import Exchange, pack


class Requests:
    """The calls that were answered, each with its request."""

    def __init__(self, folder: Path) -> None:
        calls = {(call.attempt_id, call.call): call for call in read_lines(folder, Call)}
        self._texts: dict[str, Any] = {}
        self._by_attempt: dict[str, list[tuple[Call, Request]]] = defaultdict(list)
        for line in read_lines(folder, Relayed):
            self._texts |= {key: json.loads(text) for key, text in line.texts.items()}
            call = calls.get((line.attempt_id, line.call))
            if call and not call.error and line.sent:
                self._by_attempt[line.attempt_id].append((call, self._request(line, call)))

    def _request(self, line: Relayed, call: Call) -> Request:
        def prompt(keys: list[str]) -> Request:
            tools, *messages = (self._texts[key] for key in keys)
            return Request(messages, tools, salt=line.salt)

        counts = call.cached_tokens, call.output_tokens
        return replace(
            prompt(line.sent or []),
            reply=self._texts[line.reply] if line.reply else None,
            usage=None if call.prompt_tokens is None else Usage(call.prompt_tokens, *counts),
            sent_s=call.start_s,
            end_s=call.end_s,
            unedited=prompt(line.received) if line.received else None,
            by_policy=call.kind == "policy",
        )

    def __iter__(self) -> Iterator[Request]:
        return (request for calls in self._by_attempt.values() for _, request in calls)

    def trajectory(self, attempt_id: str) -> dict[str, Any]:
        calls = self._by_attempt[attempt_id]
        views = [
            Exchange(r.messages, r.tools, r.reply, salt=r.salt or "", conversation=c.conversation)
            for c, r in calls
        ]
        own = [r for call, r in calls if call.conversation == MAIN] or [calls[-1][1]]
        last = own[-1].unedited or own[-1]
        messages = [*(last.messages or ()), *filter(None, [own[-1].reply])]
        return {"info": {"tools": last.tools}, "messages": messages, "views": pack(views)}
