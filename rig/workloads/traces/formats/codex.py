"""The log that Codex writes, one event a line."""

from collections.abc import Iterator
from typing import Any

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


class Codex:
    def __init__(self) -> None:
        self._logs = [Builder()]
        self._total: object = None
        self._instructions = ""

    def feed(self, event: Event) -> None:
        log, payload = self._logs[-1], event["payload"]
        log.now_s = time_of(event.get("timestamp"))
        if event["type"] == "session_meta" and not log.trace.messages:
            stated = (payload.get("base_instructions") or {}).get("text")
            self._instructions = stated or payload.get("instructions") or ""
            self._open(log)
        elif event["type"] == "compacted":
            self._logs.append(log := Builder())
            log.gaps[RESTARTED] += 1
            self._open(log)
            for item in payload.get("replacement_history") or ():
                self._item(log, item)
            log.trace.turns.clear()
            if not payload.get("replacement_history"):
                log.say("user", payload.get("message") or "")
        elif event["type"] == "response_item":
            self._item(log, payload)
        elif payload.get("type") == "token_count" and (info := payload.get("info")):
            repeated, self._total = info == self._total, info
            if log.trace.turns and not log.trace.turns[-1].usage and not repeated:
                log.trace.turns[-1].usage = _codex_usage(info["last_token_usage"])

    def traces(self) -> Iterator[Trace]:
        return (log.finish() for log in self._logs)

    def _open(self, log: Builder) -> None:
        if self._instructions:
            log.say("system", self._instructions)

    def _item(self, log: Builder, item: Event) -> None:
        kind = item["type"]
        if kind == "message" and item["role"] != "assistant":
            log.say(
                "user" if item["role"] == "user" else "system", text_of(item["content"], log.gaps)
            )
            return
        if kind.endswith("_output"):
            log.result(item["call_id"], text_of(item["output"], log.gaps))
            return
        if kind == "message":
            piece = assistant_message(text_of(item["content"], log.gaps))
        elif kind == "reasoning":
            log.gaps["encrypted pieces of reasoning, left out"] += bool(
                item.get("encrypted_content")
            )
            piece = assistant_message(
                reasoning=text_of(item.get("content") or item.get("summary"), log.gaps)
            )
        elif kind in ("function_call", "custom_tool_call"):
            arguments = item["arguments"] if kind == "function_call" else {"input": item["input"]}
            piece = assistant_message(calls=[tool_call(item["call_id"], item["name"], arguments)])
        else:
            log.gaps[f"items of type '{kind}', left out"] += 1
            return
        if log.last_reply:
            log.add_to_reply(piece)
        else:
            log.reply(piece)


def _codex_usage(usage: Event) -> Usage | None:
    if (prompt := count(usage, "input_tokens")) is None:
        return None
    return Usage(prompt, count(usage, "cached_input_tokens"), count(usage, "output_tokens"))


FORMAT = Lines(any_object_has("payload", "type"), Codex)
