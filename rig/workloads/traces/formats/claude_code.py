"""The log that Claude Code writes, one event a line."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from rig.core.messages import Message
from rig.workloads.traces.builder import (
    RESTARTED,
    Builder,
    assistant_message,
    count,
    text_of,
    time_of,
    tool_call,
)
from rig.workloads.traces.formats import Lines, any_object_has
from rig.workloads.traces.trace import Trace, Usage

Event = dict[str, Any]


class ClaudeCode:
    def __init__(self) -> None:
        self._parts: list[list[Event]] = [[]]

    def feed(self, event: Event) -> None:
        if event.get("subtype") == "compact_boundary":
            self._parts.append([])
        elif event.get("type") in ("user", "assistant"):
            content = event["message"]["content"]
            parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
            event["parts"] = [{**part, "type": part["type"]} for part in parts]
        if "uuid" in event:
            self._parts[-1].append(event)

    def traces(self) -> Iterator[Trace]:
        for number, events in enumerate(self._parts):
            log = Builder()
            log.gaps[RESTARTED] += number > 0
            reply_id = None
            for event in _main_line(events, log.gaps):
                message, log.now_s = event["message"], time_of(event.get("timestamp"))
                if event["type"] == "user":
                    _claude_user(log, event["parts"])
                elif message.get("model") == "<synthetic>":
                    log.gaps["messages that the client wrote in the model's name, left out"] += 1
                elif message.get("id") == reply_id and reply_id and log.trace.turns:
                    log.add_to_reply(_claude_reply(event["parts"], log.gaps))
                    log.trace.turns[-1].usage = _claude_usage(message)
                else:
                    reply_id = message.get("id")
                    log.reply(_claude_reply(event["parts"], log.gaps), _claude_usage(message))
            yield log.finish()


def _main_line(events: list[Event], gaps: Counter[str]) -> list[Event]:
    """The messages that led to the last one, each reply's lines together and before its results."""
    if own := [event for event in events if not event.get("isSidechain")]:
        gaps["lines of sub-agents, left out"] += len(events) - len(own)
        events = own
    place = {event["uuid"]: i for i, event in enumerate(events)}
    i = max((i for i, event in enumerate(events) if "parts" in event), default=-1)
    ancestors = set()
    while i >= 0:
        ancestors.add(i)
        i = min(i - 1, place.get(events[i].get("parentUuid"), i - 1))
    # Parallel calls branch the chain, so their lines are found by reply and by call.
    replies = {
        events[i]["message"].get("id") for i in ancestors if events[i]["type"] == "assistant"
    }
    calls: set[str] = set()
    kept: dict[object, list[Event]] = {}
    for i, event in enumerate(events):
        if "parts" not in event:
            gaps["attachments, left out"] += event.get("type") == "attachment"
        elif event["type"] == "assistant" and event["message"].get("id") in replies:
            kept.setdefault(event["message"].get("id") or i, []).append(event)
            calls |= {part["id"] for part in event["parts"] if part["type"] == "tool_use"}
        elif i in ancestors or any(part.get("tool_use_id") in calls for part in event["parts"]):
            kept[i] = [event]
        else:
            gaps["lines of branches that were rewound, left out"] += 1
    return [event for group in kept.values() for event in group]


def _claude_user(log: Builder, parts: list[Event]) -> None:
    for part in parts:
        if part["type"] == "tool_result":
            text = text_of(part.get("content"), log.gaps)
            log.result(part["tool_use_id"], text, int(bool(part.get("is_error"))))
    if said := [part for part in parts if part["type"] != "tool_result"]:
        log.say("user", text_of(said, log.gaps))


def _claude_reply(parts: list[Event], gaps: Counter[str]) -> Message:
    spoken = [part for part in parts if part["type"] not in ("thinking", "tool_use")]
    return assistant_message(
        text_of(spoken, gaps),
        "\n".join(part["thinking"] for part in parts if part["type"] == "thinking"),
        (tool_call(p["id"], p["name"], p["input"]) for p in parts if p["type"] == "tool_use"),
    )


def _claude_usage(message: Event) -> Usage | None:
    usage = message.get("usage") or {}
    if (fresh := count(usage, "input_tokens")) is None:
        return None
    read, written = (count(usage, f"cache_{way}_input_tokens") for way in ("read", "creation"))
    return Usage(fresh + (written or 0) + (read or 0), read, count(usage, "output_tokens"))


FORMAT = Lines(any_object_has("uuid", "type"), ClaudeCode)
