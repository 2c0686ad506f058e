"""Qwen Code's chats, and the files of its sub-agents: a tree of records, one a line."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from rig.core.ids import digest
from rig.core.messages import Aside, Message, Usage
from rig.logs.builder import Builder, Continued, time_of
from rig.logs.formats import Lines, Stored, any_object_has
from rig.logs.formats.gemini.contents import add_user_parts, parts_of, reply_of
from rig.logs.trace import Trace
from rig.wire.parts import Json, count

TYPES = ("user", "assistant", "tool_result", "system")
IN_REPLIES = ("prompt", "cachedContent", "candidates", "thoughts", "total")
IN_TELEMETRY = ("input", "cached_content", "output", "thoughts", "total")


class QwenCode:
    def __init__(self) -> None:
        self._records: list[Json] = []
        self._replies: dict[str, Aside] = {}
        self._reported: list[Aside] = []
        """Telemetry repeats the replies' counts, and alone has those of summaries and helpers."""

    def feed(self, record: Json) -> None:
        if "message" in record and record["type"] not in TYPES:
            raise ValueError(f"a message's line has the unknown type {record['type']!r}")
        record.pop("toolCallResult", None)  # only for display, and it takes much memory
        self._records.append(record)
        name, payload = record["uuid"], record.get("systemPayload") or {}
        event, figures = payload.pop("uiEvent", {}), record.get("usageMetadata") or {}
        if usage := _usage(figures, [f"{each}TokenCount" for each in IN_REPLIES]):
            self._replies[name] = _call(record, usage, record.get("model"), record.get("agentId"))
        elif usage := _usage(event, [f"{each}_token_count" for each in IN_TELEMETRY]):
            agent = "".join(str(event.get("prompt_id")).split("#")[1:2])  # chat#agent#round
            self._reported.append(_call(record, usage, event.get("model"), agent))

    def traces(self) -> Iterator[Trace]:
        whole, branch = Continued(), _last_branch(self._records)
        before, after = (sum("message" in r for r in each) for each in (self._records, branch))
        whole.gaps["messages that were rewound, left out"] += before - after
        log = whole.begin()
        for record in branch:
            log.now_s, payload = time_of(record.get("timestamp")), record.get("systemPayload") or {}
            if record.get("subtype") in ("chat_compression", "agent_bootstrap"):
                if history := payload.get("compressedHistory") or payload.get("history"):
                    log = whole.begin()
                    _add_history(history, log)
            elif record.get("subtype") != "realtime_message":
                self._add(record, log, whole)
            log.trace.project = record.get("cwd")
        whole.asides += (call for name, call in self._replies.items() if whole.is_new(name))
        known = Counter(call.usage.prompt_tokens for call in self._replies.values())
        for call in self._reported:
            known[call.usage.prompt_tokens] -= 1
            whole.asides += [call] * (known[call.usage.prompt_tokens] < 0)
        return iter(whole.traces())

    def _add(self, record: Json, log: Builder, whole: Continued) -> None:
        parts = parts_of(record["message"]["parts"]) if "message" in record else []
        call, before = self._replies.get(record["uuid"]), len(log.trace.turns)
        if record["type"] != "assistant":
            if parts:
                add_user_parts(log, parts)
        elif log.last_reply and not call and "agentId" in record:  # a line for each tool call
            log.add_to_reply(_reply(parts, log))
        elif parts or "agentId" in record:
            log.answered_by(record.get("model"))
            whole.reply(record["uuid"], _reply(parts, log), call.usage if call else None)
            for turn in log.trace.turns[before:]:
                turn.unique_id = call.unique_id if call else record["uuid"]


def _call(record: Json, usage: Usage, model: str | None, agent: str | None) -> Aside:
    """A sub-agent's call is in its own file and in its parent's telemetry, with no id in common."""
    name = digest([agent, usage.prompt_tokens, usage.output_tokens]) if agent else record["uuid"]
    return Aside(usage, model, time_of(record.get("timestamp")), name)


def _last_branch(records: list[Json]) -> list[Json]:
    """Those that led to the last reply. Where a parent is lost, the line before stands for it."""
    places = {record["uuid"]: place for place, record in enumerate(records)} | {None: -1}
    place = max(
        (i for i, record in enumerate(records) if record["type"] == "assistant"), default=-1
    )
    branch = []
    while place >= 0:
        branch.append(records[place])
        place = min(place - 1, places.get(records[place].get("parentUuid", ""), place))
    return branch[::-1]


def _add_history(contents: list[Json], log: Builder) -> None:
    for content in contents:
        if content["role"] == "model":
            log.reply(_reply(parts_of(content.get("parts")), log), is_call=False)
        else:
            add_user_parts(log, parts_of(content.get("parts")))


def _reply(parts: list[Json], log: Builder) -> Message:
    """Unlike Gemini CLI, it sends thoughts again."""
    thoughts = "".join(part.get("text", "") for part in parts if part.get("thought"))
    reply = reply_of([part for part in parts if not part.get("thought")], log.gaps)
    return reply | ({"reasoning": thoughts} if thoughts else {})


def _usage(figures: Json, names: list[str]) -> Usage | None:
    prompt, cached, output, thoughts, total = (count(figures, name) for name in names)
    if not prompt:
        return None
    # Gemini counts thoughts beside the output, and other providers within it.
    both = (output or 0) + (thoughts or 0)
    return Usage(prompt, cached, both if total == prompt + both else output)


def _claims(values: list[object]) -> bool:
    records = [value for value in values if isinstance(value, dict) and "uuid" in value]
    return any_object_has("parts")([record.get("message") for record in records])


def _is_side_file(path: Path) -> bool:
    beside_chats = (
        path.name in ("meta.json", "extract-cursor.json") and (path.parent / "chats").is_dir()
    )
    return beside_chats or path.match("projects/*/chats/*.*.json*")


FORMAT = (Stored(_is_side_file, lambda path: []), Lines(_claims, QwenCode))
