"""The events that GitHub Copilot CLI writes, one a line. A reply has no count of its prompt."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from rig.core.messages import Aside, Options, Usage
from rig.logs.builder import Builder, Continued, SubAgent, time_of
from rig.logs.formats import Lines, Stored
from rig.logs.trace import Trace
from rig.wire.parts import Json, assistant_message, count, tool_call

EXIT_CODE = re.compile(r"with exit code (-?\d+)>\s*$")
SIGNS = ("session.start", "user.message", "assistant.message")


class Copilot:
    def __init__(self) -> None:
        self._sessions: list[dict[str | None, list[Json]]] = [defaultdict(list)]
        """The events of each sub-agent by the call that started it, and the others under None."""
        self._started_by: dict[str, str] = {}
        self._tasks: dict[str, str] = {}

    def feed(self, event: Json) -> None:
        kind, data, agent = event["type"], event["data"], event.get("agentId")
        if kind == "session.start" and not agent:
            self._sessions.append(defaultdict(list))
        elif kind == "subagent.started":
            agent = agent or data["toolCallId"]
            self._started_by[agent] = data["toolCallId"]
        for call in data.get("toolRequests") or ():
            if isinstance(arguments := call.get("arguments"), dict) and "prompt" in arguments:
                self._tasks[call["toolCallId"]] = str(arguments["prompt"])
        if not kind.startswith("hook.") and not event.get("ephemeral"):
            owner = self._started_by.get(agent, agent) if agent else data.get("parentToolCallId")
            self._sessions[-1][owner].append(event)

    def traces(self) -> Iterator[Trace]:
        for agents in filter(None, self._sessions):
            main = agents.pop(None, [])
            sub_agents = (
                SubAgent(
                    time_of(events[0].get("timestamp")),
                    _read(events, self._tasks.get(name or "", "")),
                )
                for name, events in agents.items()
            )
            yield from _read(main, "", Continued(sub_agents))


def _read(events: list[Json], task: str, whole: Continued | None = None) -> list[Trace]:
    """Older releases do not repeat a sub-agent's `task` among its events."""
    whole = whole or Continued()
    log, call_id, summed_up = whole.begin(), None, None
    # It is written again with each of the user's messages, and is sent once.
    system = [event["data"]["content"] for event in events if event["type"] == "system.message"]
    whole.gaps["changes of the system prompt, left out"] += len(set(system[1:]) - set(system[:1]))
    for text in system[:1]:
        log.say("system", text)
    for event in events:
        kind, data, log.now_s = event["type"], event["data"], time_of(event.get("timestamp"))
        if kind in ("session.start", "session.resume", "session.model_change", "subagent.started"):
            log.answered_by(data.get("newModel") or data.get("selectedModel") or data.get("model"))
            log.options = Options(data.get("reasoningEffort", log.options.effort))
            log.trace.project = log.trace.project or (data.get("context") or {}).get("cwd")
        elif kind in ("user.message", "system.notification"):
            log.gaps["attachments, left out"] += len(data.get("attachments") or ())
            log.say("user", data.get("transformedContent") or data["content"])
        elif kind == "assistant.turn_start":
            call_id = None
        elif kind == "assistant.message":
            if len(log.trace.messages) == len(system[:1]):
                log.say("user", task)
            _add_reply(event, log, whole, call_id == data.get("apiCallId", ""))
            call_id = data.get("apiCallId", "")
        elif kind == "tool.execution_complete" and not data.get("isUserRequested"):
            log.result(data["toolCallId"], *_result(data))
        elif kind == "session.compaction_start":  # the agent goes on while the summary is written
            summed_up = len(log.trace.messages)
        elif kind == "session.compaction_complete":
            whole.asides += _summary_call(event, log)
            if data.get("success"):
                log = _compacted(log, whole.begin(), data.get("summaryContent") or "", summed_up)
            summed_up = None
        elif kind == "session.context_cleared":
            log = _compacted(log, whole.begin(), data.get("initialMessage") or "", None)
        elif kind == "session.truncation":
            log.gaps["cuts of the history by the agent, left out"] += 1
    return whole.traces()


def _id_of(event: Json) -> str:
    return f"{event['id']} {event.get('timestamp')}"


def _add_reply(event: Json, log: Builder, whole: Continued, same_call: bool) -> None:
    data = event["data"]
    requests = data.get("toolRequests") or ()
    calls = (
        tool_call(each["toolCallId"], each["name"], each.get("arguments")) for each in requests
    )
    reply = assistant_message(data.get("content") or "", data.get("reasoningText") or "", calls)
    if same_call and log.last_reply:
        log.add_to_reply(reply)
        return
    log.answered_by(data.get("model"))
    whole.reply(event["id"], reply, None)
    for turn in log.trace.turns[-1:]:
        turn.unique_id = turn.unique_id or _id_of(event)


def _result(data: Json) -> tuple[str, int]:
    if not data.get("success"):
        return (data.get("error") or {}).get("message") or "", 1
    text = (data.get("result") or {}).get("content") or ""
    return text, int(stated[1]) if (stated := EXIT_CODE.search(text[-50:])) else 0


def _summary_call(event: Json, log: Builder) -> Iterator[Aside]:
    used = event["data"].get("compactionTokensUsed") or {}
    older = {"input": "inputTokens", "cachedInput": "cacheReadTokens", "output": "outputTokens"}
    prompt, read, output = (count(used, old if old in used else new) for old, new in older.items())
    if prompt:
        usage = Usage(prompt, read, output, count(used, "cacheWriteTokens"))
        yield Aside(usage, used.get("model") or log.model, log.now_s, _id_of(event))


def _compacted(old: Builder, log: Builder, summary: str, summed_up: int | None) -> Builder:
    messages, log.now_s = old.trace.messages, old.now_s
    log.trace.project, log.options = old.trace.project, old.options
    log.answered_by(old.model)
    log.trace.messages += [dict(each) for each in messages[:1] if each["role"] == "system"]
    log.say("user", summary)
    start = summed_up or len(messages)
    while start < len(messages) and messages[start]["role"] == "tool":
        start -= 1
    for place, message in enumerate(messages[start:], start):
        if message["role"] == "assistant":
            log.reply(message, is_call=False)
        else:
            action = old.trace.actions.get(place)
            log.add(message, status=action.exit_status if action else None)
    return log


def _is_event(value: object) -> bool:
    return isinstance(value, dict) and value.get("type") in SIGNS and "data" in value


def _is_side_file(path: Path) -> bool:
    return path.match("session-state/*/*") and path.name != "events.jsonl"


FORMAT = (
    Stored(_is_side_file, lambda path: []),
    Lines(lambda values: any(map(_is_event, values)), Copilot),
)
