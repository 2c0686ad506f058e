"""The log that Claude Code writes, one event a line, and what it prints as stream-json."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from rig.logs.builder import RESTARTED, Builder, time_of
from rig.logs.formats import Lines, any_object_has
from rig.logs.trace import Trace
from rig.wire import ANTHROPIC
from rig.wire.anthropic import blocks_of, read_reply
from rig.wire.parts import text_of

Event = dict[str, Any]
Agents = dict[str | None, list[Event]]
"""The events of each sub-agent, and under None those of the main conversation."""


class ClaudeCode:
    def __init__(self) -> None:
        self._parts: list[Agents] = [{None: []}]
        self._owners: dict[str, str] = {}
        self._quoted: dict[str, ClaudeCode] = {}

    def feed(self, event: Event) -> None:
        owner, data = self._owner(event), event.get("data")
        if event.get("type") == "progress" and data and data.get("type") == "agent_progress":
            self._quoted.setdefault(data["agentId"], ClaudeCode()).feed(data["message"])
        if event.get("type") in ("user", "assistant"):
            blocks = blocks_of(event["message"]["content"])
            event["parts"] = [{**block, "type": block["type"]} for block in blocks]
        elif isinstance(event.get("message"), dict) and "role" in event["message"]:
            raise ValueError(f"a message's line has the unknown type {event.get('type')!r}")
        if event.get("subtype") == "compact_boundary":
            if owner is None:
                self._parts.append({None: []})
            else:  # what it had until now is a conversation of its own
                self._parts[-1][str(event["uuid"])] = self._parts[-1].pop(owner, [])
        if "uuid" in event:
            # This places a sub-agent among the main conversation's lines.
            event["place"] = len(self._parts[-1][None])
            self._parts[-1].setdefault(owner, []).append(event)

    def _owner(self, event: Event) -> str | None:
        if not event.get("isSidechain"):
            return event.get("parent_tool_use_id") if "message" in event else None
        owner = event.get("agentId") or self._owners.get(event.get("parentUuid") or "")
        self._owners[event["uuid"]] = owner or event["uuid"]
        return self._owners[event["uuid"]]

    def traces(self) -> Iterator[Trace]:
        for number, agents in enumerate(self._parts):
            main = agents.pop(None)
            if not any("parts" in event for event in main):  # a sub-agent's own file
                yield from (_conversation(events, {}) for events in agents.values())
                continue
            trace = _conversation(main, agents)
            trace.gaps[RESTARTED] += number > 0
            for _, (place, name) in trace.refers:
                if log := self._quoted.pop(
                    name.removeprefix("agent-").removesuffix(".jsonl"), None
                ):
                    trace.quoted[place] = next(log.traces(), Trace())
            yield trace


def _conversation(events: list[Event], agents: Agents) -> Trace:
    log, reply_id = Builder(), None
    waiting = sorted(filter(None, agents.values()), key=lambda theirs: theirs[0]["place"])
    for event in _main_line(events, log.gaps):
        message, log.now_s = event["message"], time_of(event.get("timestamp"))
        if event["type"] == "user":
            _add_user(log, event, agents)
        elif message.get("model") == "<synthetic>":
            log.gaps["messages that the client wrote in the model's name, left out"] += 1
        elif message.get("id") == reply_id and reply_id and log.last_reply:
            log.add_to_reply(read_reply(event["parts"], log.gaps))
            log.trace.turns[-1].usage = ANTHROPIC.usage(message)
        else:
            while waiting and waiting[0][0]["place"] <= event["place"]:
                log.add_child(_conversation(waiting.pop(0), {}))
            if not log.trace.messages:  # a stream does not repeat the prompt that it was given
                log.gaps["trajectories without their first message"] += 1
                log.say("user", "")
            reply_id = message.get("id")
            log.answered_by(message.get("model"))
            log.reply(read_reply(event["parts"], log.gaps), ANTHROPIC.usage(message))
            if len(reply_id or "") > 16:  # a gateway's may be a mere counter
                log.trace.turns[-1].unique_id = reply_id
    for theirs in waiting:
        log.add_child(_conversation(theirs, {}))
    return log.finish()


def _main_line(events: list[Event], gaps: Counter[str]) -> list[Event]:
    """The messages that led to the last reply, each reply's lines together, before its results."""
    place = {event["uuid"]: i for i, event in enumerate(events)}
    answers = (i for i, event in enumerate(events) if event.get("type") == "assistant")
    i = max((i for i in answers if events[i]["message"].get("model") != "<synthetic>"), default=-1)
    ancestors = set()
    while i >= 0:
        ancestors.add(i)
        if events[i].get("parentUuid", "") is None:
            break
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
            gaps["lines that were rewound or never answered, left out"] += 1
    return [event for group in kept.values() for event in group]


def _add_user(log: Builder, event: Event, agents: Agents) -> None:
    for part in event["parts"]:
        if part["type"] == "tool_result":
            text = text_of(part.get("content"), log.gaps)
            log.result(part["tool_use_id"], text, int(bool(part.get("is_error"))))
    if said := [part for part in event["parts"] if part["type"] != "tool_result"]:
        log.say("user", text_of(said, log.gaps))
    result = event.get("toolUseResult")
    if isinstance(result, dict) and (agent := result.get("agentId")) and agent not in agents:
        name = f"agent-{agent}.jsonl"
        places = [f"{event.get('sessionId')}/subagents/{name}", name]
        log.trace.refers.append((len(log.trace.turns), places))


FORMAT = Lines(any_object_has("uuid", "type"), ClaudeCode)
