"""The events of OpenHands' agent SDK, each with a `kind`."""

from collections import Counter
from collections.abc import Iterator
from itertools import groupby

from rig.core.messages import Aside, Message, Tools, Usage
from rig.logs.builder import Builder, Continued, add_user_text, time_of
from rig.logs.formats.openhands.outputs import MAX_CHARS, shell_output, shortened
from rig.wire.parts import Json, assistant_message, count, text_of, tool_call

RESULTS = ("ObservationEvent", "AgentErrorEvent", "UserRejectObservation")
SENT = ("SystemPromptEvent", "MessageEvent", "ActionEvent", "CondensationSummaryEvent", *RESULTS)
OUTSIDE_THE_TREE = ("ConversationStateUpdateEvent", "ConversationErrorEvent")
NEVER_SENT = (
    "CondensationRequest",
    "HookExecutionEvent",
    "InterruptEvent",
    "LLMCompletionLogEvent",
    "PauseEvent",
    "StreamingDeltaEvent",
    "TokenEvent",
    *OUTSIDE_THE_TREE,
)
MAX_RESULT_CHARS = 50_000
SENT_THEIR_REASONING = ("kimi", "minimax", "deepseek")  # and Claude, as thinking blocks


def is_event(value: Json) -> bool:
    return "source" in value and value.get("kind") in (*SENT, *NEVER_SENT, "Condensation")


def play(events: list[Json], about: Json, whole: Continued) -> None:
    if any(event["kind"] == "ACPToolCallEvent" for event in events):
        raise ValueError("another agent ran this conversation, through ACP. Give that agent's log")
    first_s, last_s = (time_of(events[place].get("timestamp")) or 0 for place in (0, -1))
    if first_s > last_s and events[0]["kind"] != "SystemPromptEvent":  # a server's "newest first"
        events = events[::-1]
    calls = counted_calls(about)
    model = ((about.get("agent") or about.get("metadata") or {}).get("llm") or {}).get("model", "")
    resends = any(name in model.lower() for name in SENT_THEIR_REASONING)
    for view in _views(_last_branch(events, whole.gaps), whole.gaps):
        log = whole.begin()
        log.answered_by(model)
        for _, group in groupby(view, _reply_or_event):
            first, *others = group
            log.now_s = time_of(first.get("timestamp"))
            if first["kind"] == "ActionEvent" or _role(first) == "assistant":
                call = calls.get(first.get("llm_response_id"))
                log.answered_by(call and call.model)
                usage = call.usage if call else None
                whole.reply(first["id"], _reply([first, *others], resends, log.gaps), usage)
            else:
                _add(first, log)


def _role(event: Json) -> str | None:
    return event["llm_message"]["role"] if event["kind"] == "MessageEvent" else None


def _reply_or_event(event: Json) -> object:
    """The parallel calls of a reply are an event each."""
    return (event["kind"] == "ActionEvent" and event["llm_response_id"]) or event["id"]


def counted_calls(about: Json) -> dict[str | None, Aside]:
    """By the response's id. Events have none: it is in base_state.json, or an evaluation's line."""
    by_model = (about.get("stats") or {}).get("usage_to_metrics") or {}
    calls: dict[str | None, Aside] = {}
    for metrics in [about.get("metrics") or {}, *by_model.values()]:
        for each in metrics.get("token_usages") or ():
            if prompt := count(each, "prompt_tokens"):
                read, written = (count(each, f"cache_{way}_tokens") for way in ("read", "write"))
                usage = Usage(prompt, read, count(each, "completion_tokens"), written)
                calls[each["response_id"]] = Aside(usage, each.get("model") or None)
    return calls


def _last_branch(events: list[Json], gaps: Counter[str]) -> list[Json]:
    places = {event["id"]: place for place, event in enumerate(events)} | {"__root__": -1}
    place = max((i for i, e in enumerate(events) if e["kind"] not in NEVER_SENT), default=-1)
    branch = []
    while place >= 0:
        branch.append(events[place])
        place = min(place - 1, places.get(events[place].get("parent_id"), place - 1))
    before, after = (sum(event["kind"] in SENT for event in each) for each in (events, branch))
    gaps["messages that were rewound, left out"] += before - after
    return branch[::-1]


def _views(events: list[Json], gaps: Counter[str]) -> Iterator[list[Json]]:
    """The history before each condensation, and at the end."""
    view: list[Json] = []
    for event in events:
        if event["kind"] == "Condensation":
            yield view
            forgotten = set(event["forgotten_event_ids"])
            view = [each for each in view if each["id"] not in forgotten]
            if event.get("summary") is not None and event.get("summary_offset") is not None:
                gaps["calls that wrote a summary, left out"] += 1
                # Older releases replace the last summary without listing it as forgotten.
                view = [each for each in view if each["kind"] != "CondensationSummaryEvent"]
                summary = {"kind": "CondensationSummaryEvent", "id": f"{event['id']}-summary"}
                view.insert(event["summary_offset"], event | summary)
        elif event["kind"] in SENT:
            view.append(event)
        elif event["kind"] not in NEVER_SENT:
            gaps[f"events of kind '{event['kind']}', left out"] += 1
    yield view


def _reply(events: list[Json], resends_reasoning: bool, gaps: Counter[str]) -> Message:
    said = events[0].get("llm_message") or events[0]
    thinking = "\n".join(block.get("thinking", "") for block in said.get("thinking_blocks") or ())
    reasoning = thinking or said.get("reasoning_content") or ""
    if reasoning and not (thinking or resends_reasoning):
        gaps["pieces of reasoning, which are not sent again, left out"] += 1
        reasoning = ""
    encrypted = (said.get("responses_reasoning_item") or {}).get("encrypted_content")
    gaps["encrypted pieces of reasoning, left out"] += bool(encrypted)
    calls = [event["tool_call"] for event in events if event["kind"] == "ActionEvent"]
    calls = [call | call.get("function", {}) for call in calls]
    return assistant_message(
        text_of(said["thought"] if calls else said["content"], gaps),
        reasoning,
        (tool_call(call["id"], call["name"], call["arguments"]) for call in calls),
    )


def _add(event: Json, log: Builder) -> None:
    kind, added = event["kind"], event.get("extended_content") or []
    if kind == "SystemPromptEvent":
        log.trace.tools = _tools(event.get("tools") or [])
        parts = [event["system_prompt"], event.get("dynamic_context")]
        log.say("system", text_of([part for part in parts if part], log.gaps))
    elif kind == "CondensationSummaryEvent":
        add_user_text(log, event["summary"])
    elif _role(event) == "system":
        log.say("system", text_of(event["llm_message"]["content"], log.gaps))
    elif kind == "MessageEvent":
        add_user_text(log, text_of(event["llm_message"]["content"] + added, log.gaps))
    elif kind == "AgentErrorEvent":
        log.result(event["tool_call_id"], event["error"], 1)
    elif kind == "UserRejectObservation":
        log.result(event["tool_call_id"], f"Action rejected: {event['rejection_reason']}", 1)
    else:
        text, status = _output(event["observation"], log.gaps)
        text = text_of([shortened(text, MAX_RESULT_CHARS), *added], log.gaps)
        log.result(event["tool_call_id"], text, status)


def _tools(tools: list[Json]) -> Tools:
    """Newer releases store a class's name in the place of a tool's parameters."""
    return tools if tools and all("function" in tool for tool in tools) else None


def _output(observation: Json, gaps: Counter[str]) -> tuple[str, int | None]:
    stored = next((key for key in ("content", "output", "message") if key in observation), "")
    gaps["tool results whose text is not stored, taken as empty"] += not stored
    text, failed = text_of(observation.get(stored), gaps), bool(observation.get("is_error"))
    status: int | None = int(failed)
    if "exit_code" in (metadata := observation.get("metadata") or {}):
        text, status = shell_output(text, metadata)
        text, status = shortened(text, MAX_CHARS), status or (1 if failed else status)
    return "[An error occurred during execution.]\n\n" * failed + text, status
