"""What the model saw in each call, as a trajectory stores it: each distinct message once."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rig.core.messages import MAIN, Message


@dataclass
class Exchange:
    """One request and its reply. Each has a line in calls.jsonl, in the same order."""

    prompt: list[Message] | None = None
    tools: list[dict[str, Any]] | None = None
    reply: Message | None = None
    new: int | None = None
    """How many of the last messages entered the history after the previous reply."""
    salt: str = ""
    prompt_ids: list[int] | None = None
    output_ids: list[int] | None = None
    history: int | None = None
    """How many messages the whole history had. None in a policy's own call, and in a log."""
    conversation: str = MAIN
    hashed: dict[str, Any] | None = None
    """In a log without text: see `Request.hashed`."""


def pack(calls: Sequence[Exchange]) -> dict[str, Any]:
    table: list[Any] = []
    places: dict[object, list[int]] = {}

    def place(item: Any) -> int:
        # The order of keys can change a prompt, so a list of tools goes by its text.
        alike = places.setdefault(item["content"] if "content" in item else json.dumps(item), [])
        for i in alike:
            if table[i] == item:
                return i
        alike.append(len(table))
        table.append(item)
        return alike[-1]

    packed: list[dict[str, Any]] = [
        vars(call)
        | {
            "prompt": [place(message) for message in call.prompt or ()] or None,
            "tools": call.tools and place(call.tools),
            "reply": call.reply and place(call.reply),
        }
        for call in calls
    ]
    return {"items": table, "calls": packed}


def unpack(views: dict[str, Any]) -> Iterator[Exchange]:
    table = views["items"]
    for call in views["calls"]:
        whole = {key: None if call[key] is None else table[call[key]] for key in ("tools", "reply")}
        yield Exchange(
            **call | whole | {"prompt": call["prompt"] and [table[i] for i in call["prompt"]]}
        )
