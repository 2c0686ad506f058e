"""What each attempt's model saw, packed for the page within a budget."""

import base64
import gzip
import json
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from rig.core.errors import BadInput
from rig.core.messages import Message
from rig.record.reader import Record
from rig.record.schema import Attempt
from rig.record.trajectories import Trajectories

BUDGET_BYTES = 7_000_000
MOST_ATTEMPTS = 1000
LIMITS = (20_000, 4000, 1500, 600, 200)  # characters of a message, tried in turn


def pack_attempts(record: Record, folders: Sequence[Path]) -> dict[str, Any]:
    """A list of the attempts, and a compressed text for each task, which is opened on demand.

    The arms of a task share most of their messages, and each is stored once.
    """
    by_task = defaultdict(list)
    for attempt in record.attempts:
        by_task[attempt.task].append(attempt)
    listed: list[list[Any]] = []
    packs: list[str] = []
    tasks = max(1, len(by_task) * MOST_ATTEMPTS // max(len(record.attempts), MOST_ATTEMPTS))
    left, readers = BUDGET_BYTES, list(map(Trajectories, folders))
    for number, attempts in enumerate(list(by_task.values())[:tasks]):
        packs.append(_pack(attempts, record, readers, left // (tasks - number)))
        left -= len(packs[-1])
        for a in attempts:
            load = f", ρ {a.rho:g}, {a.concurrency} at once" if record.manifest.loads[1:] else ""
            load += f", {a.blocks} blocks" if a.blocks else ""
            repeat = f", repeat {a.repeat}" if record.manifest.repeats > 1 else ""
            label = f"{a.arm}{load}{repeat}: {a.status}{'' if a.valid else ' (invalid)'}"
            listed.append([number, a.attempt_id, label, a.trajectory])
    left_out = len(record.attempts) - len(listed)
    return {
        "tasks": list(by_task)[:tasks],
        "attempts": listed,
        "packs": packs,
        "left_out": left_out,
    }


def _pack(attempts: list[Attempt], record: Record, readers: list[Trajectories], room: int) -> str:
    places: dict[tuple[str, str], int] = {}
    calls = {}
    for attempt in attempts:
        views = _views(attempt, readers)
        items = [places.setdefault(_shown(item), len(places)) for item in views["items"]]
        rows = []
        before: list[int] = []
        for i, call in enumerate(record.calls.get(attempt.attempt_id, ())):
            seen = views["calls"][i] if i < len(views["calls"]) else {}
            prompt = [items[item] for item in seen.get("prompt") or ()]
            reply = None if seen.get("reply") is None else items[seen["reply"]]
            # A prompt is stored as how many messages of the call before it keeps, and the rest.
            pairs = enumerate(zip(prompt, before, strict=False))
            kept = next((n for n, (a, b) in pairs if a != b), min(len(prompt), len(before)))
            counts = [call.prompt_tokens, call.cached_tokens, call.output_tokens]
            rows.append([call.error or call.kind, *counts, kept, prompt[kept:], reply])
            before = prompt + ([] if reply is None else [reply])
        calls[attempt.attempt_id] = rows
    for limit in LIMITS:
        messages = [[role, _clipped(text, limit)] for role, text in places]
        data = json.dumps({"messages": messages, "calls": calls}, separators=(",", ":")).encode()
        if len(text := base64.b64encode(gzip.compress(data, 6, mtime=0)).decode()) <= room:
            return text
    return ""


def _views(attempt: Attempt, readers: list[Trajectories]) -> dict[str, Any]:
    """A folder that was sent on may have come without its trajectories, or with a part of them."""
    for reader in readers:
        with suppress(BadInput):
            views: dict[str, Any] = reader.of(attempt)["views"]
            return views
    return {"items": [], "calls": []}


def _shown(item: Message | list[Any]) -> tuple[str, str]:
    if isinstance(item, list):  # of tools
        return "", ""
    calls = (call["function"] for call in item.get("tool_calls") or ())
    parts = [
        item.get("reasoning"),
        item["content"],
        *(f"{f['name']} {f['arguments']}" for f in calls),
    ]
    return item["role"], "\n".join(filter(None, parts))


def _clipped(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    note = (
        f"[The model saw {len(text) - limit:,} more characters here, which this page leaves out.]"
    )
    return f"{text[: limit // 2]}\n{note}\n{text[-limit // 2 :]}"
