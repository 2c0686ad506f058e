"""What the model saw in each call, as a trajectory stores it: each distinct message once."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from rig.core.messages import Exchange, Message, same_start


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

    packed: list[dict[str, Any]] = []
    before: list[Message] = []
    prompt: list[int] = []
    for call in calls:
        kept = same_start(call.prompt or [], before)
        before = call.prompt or []
        prompt = prompt[:kept] + [place(message) for message in before[kept:]]
        tools, reply = (item and place(item) for item in (call.tools, call.reply))
        packed.append(vars(call) | {"prompt": prompt or None, "tools": tools, "reply": reply})
    return {"items": table, "calls": packed}


def unpack(views: dict[str, Any]) -> Iterator[Exchange]:
    table = views["items"]
    for call in views["calls"]:
        whole = {key: None if call[key] is None else table[call[key]] for key in ("tools", "reply")}
        yield Exchange(
            **call | whole | {"prompt": call["prompt"] and [table[i] for i in call["prompt"]]}
        )
