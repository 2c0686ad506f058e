"""A request from a span, by any of the three generations of OpenTelemetry's GenAI conventions."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from rig.core.messages import Message, Request, Tools, Usage
from rig.logs.formats.otel.spans import Span
from rig.wire.chat import clean_message
from rig.wire.parts import Json, assistant_message, count, tool_call, tool_definition

MESSAGE_EVENT = re.compile(r"gen_ai\.(\w+)\.message")
ROLES = {"model": "assistant", "ai": "assistant"}
PROMPT = ("input_tokens", "prompt_tokens")
OUTPUT = ("output_tokens", "completion_tokens")
READ = ("cache_read.input_tokens", "cache_read_input_tokens", "input_tokens.cached")
WRITTEN = (
    "cache_write.input_tokens",
    "cache_creation.input_tokens",
    "cache_creation_input_tokens",
    "input_tokens.cache_write",
)


class CutShort(Exception):
    """A limit on the number or the length of attributes has cut a span's messages."""


def request_of(span: Span, gaps: Counter[str]) -> Request | None:
    """None if the messages' text was not recorded."""
    attributes = span.attributes
    asked, answered = _raw_messages(span)
    messages = [message for raw in asked for message in _messages(raw, gaps)]
    if not any(message["content"] for message in messages):
        return None
    instructions = _decoded(attributes.get("gen_ai.system_instructions"), or_text=True)
    if instructions and messages[0]["role"] != "system":
        messages[:0] = _messages({"role": "system", "parts": instructions}, gaps)
    return Request(
        messages,
        _tools(attributes, gaps),
        reply=_reply(answered, gaps),
        usage=usage_of(span),
        model=attributes.get("gen_ai.request.model"),
        sent_s=span.start_s,
        end_s=span.end_s,
    )


def usage_of(span: Span) -> Usage | None:
    def figure(names: tuple[str, ...]) -> int | None:
        for name in (f"gen_ai.usage.{name}" for name in names):
            if (value := span.attributes.get(name)) is not None:
                return count({name: int(value) if str(value).isdigit() else value}, name)
        return None

    prompt, output, read, written = map(figure, (PROMPT, OUTPUT, READ, WRITTEN))
    if prompt is None:
        return None
    # The conventions include the cached tokens. Some libraries pass on Anthropic's count without.
    if (cached := (read or 0) + (written or 0)) > prompt:
        prompt += cached
    return Usage(prompt, read, output, written) if prompt else None


def _raw_messages(span: Span) -> tuple[list[Json], list[Json]]:
    """Those that were sent, and those that came back."""
    attributes = span.attributes
    whole = (
        ("gen_ai.input.messages", "gen_ai.prompt"),
        ("gen_ai.output.messages", "gen_ai.completion"),
    )
    asked, answered = (
        _decoded(attributes.get(new))
        or _decoded(attributes.get(old), or_text=True)
        or _indexed(attributes, old)
        for new, old in whole
    )
    if span.incomplete and not attributes.get("gen_ai.input.messages"):
        raise CutShort
    if isinstance(asked, str):
        asked = [{"role": "user", "content": asked}]
    if isinstance(answered, str):
        answered = [{"content": answered}]
    in_events: tuple[list[Json], list[Json]] = [], []
    for event in span.events:
        if match := MESSAGE_EVENT.fullmatch(event.name):
            if in_events[1]:
                raise ValueError(f"the span {span.id[1]} holds the events of several calls")
            in_events[0].append({"role": match[1]} | event.fields)
        elif event.name == "gen_ai.choice":
            in_events[1].append(event.fields | (_decoded(event.fields.get("message")) or {}))
    return asked or in_events[0], answered or in_events[1]


def _indexed(attributes: Json, prefix: str) -> list[Json]:
    """The objects that attributes such as gen_ai.prompt.0.role spell out."""
    found: dict[int, Json] = defaultdict(dict)
    for key in (key for key in attributes if key.startswith(f"{prefix}.")):
        number, _, name = key.removeprefix(f"{prefix}.").partition(".")
        if number.isdigit():
            found[int(number)][name] = attributes[key]
    if found and max(found) >= len(found):
        raise CutShort
    return [found[number] for number in sorted(found)]


def _decoded(value: Any, or_text: bool = False) -> Any:
    """A structured attribute may be stored as JSON text."""
    if not isinstance(value, str) or not value:
        return value
    if or_text and not re.match(r'\s*\[\s*[{"]', value):
        return value
    try:
        return json.loads(value)
    except ValueError:
        raise CutShort from None


def _parts(raw: Json) -> list[Json]:
    content = raw.get("parts", raw.get("content"))
    if isinstance(content, str) and content.startswith("[{") and raw["role"] != "tool":
        with suppress(ValueError, TypeError):  # an API's own list of parts, as JSON text
            decoded = json.loads(content)
            content = decoded if all("type" in part for part in decoded) else content
    parts = content if isinstance(content, list) else [content] if content else []
    return [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]


def _messages(raw: Json, gaps: Counter[str]) -> Iterator[Message]:
    """A tool's results may come in a user's message, and each is a message here."""
    texts, thoughts, results = [], [], []
    calls = _decoded(raw.get("tool_calls")) or _indexed(raw, "tool_calls")
    for part in _parts(raw):
        kind, text = part.get("type"), part.get("content", part.get("text"))
        if kind in ("tool_call", "tool_use"):
            calls = [*calls, part]
        elif kind in ("tool_call_response", "tool_result"):
            results.append(_result(part, gaps))
        elif kind in ("reasoning", "thinking"):
            thoughts.append(text or part.get("thinking") or "")
        elif isinstance(text, str) and kind != "blob":
            texts.append(text)
        else:
            gaps[f"parts of type '{kind}', left out"] += 1
    yield from results
    if texts or calls or not results:
        role = ROLES.get(raw["role"], raw["role"])
        message = {
            "role": "user" if results and role == "tool" else role,
            "content": "\n".join(texts),
            "reasoning": "\n".join(thoughts) or raw.get("reasoning_content"),
            "tool_calls": [_call(call, place) for place, call in enumerate(calls)],
            "tool_call_id": raw.get("tool_call_id", raw.get("id")) if role == "tool" else None,
        }
        yield clean_message(message, gaps)


def _call(call: Json, place: int) -> Json:
    function = call.get("function") or {k.removeprefix("function."): v for k, v in call.items()}
    arguments = function.get("arguments", function.get("input"))
    return tool_call(call.get("id") or place, function["name"], arguments)


def _result(part: Json, gaps: Counter[str]) -> Message:
    output: Any = next((part[key] for key in ("response", "result", "content") if key in part), "")
    is_parts = isinstance(output, list) and all(isinstance(p, dict) and "type" in p for p in output)
    if is_parts and any(each["type"] == "text" for each in output):
        output = next(_messages({"role": "user", "parts": output}, gaps))["content"]
    text = output if isinstance(output, str) else json.dumps(output, ensure_ascii=False)
    call_id = part.get("id") or part.get("tool_use_id") or 0
    return {"role": "tool", "content": text, "tool_call_id": str(call_id)}


def _reply(answered: list[Json], gaps: Counter[str]) -> Message | None:
    """Some libraries record thinking as a choice of its own, before the reply."""
    thoughts = [raw.get("content") or "" for raw in answered if raw.get("role") == "thinking"]
    choices = [raw for raw in answered if raw.get("role") != "thinking"]
    if not choices:
        return None
    gaps["further choices of a response, left out"] += len(choices) - 1
    raw = {"reasoning_content": "\n".join(thoughts)} | choices[0] | {"role": "assistant"}
    reply = list(_messages(raw, gaps))[-1]
    return None if reply == assistant_message() else reply


def _tools(attributes: Json, gaps: Counter[str]) -> Tools:
    listed = _decoded(attributes.get("gen_ai.tool.definitions"))
    tools = []
    for each in listed or _indexed(attributes, "llm.request.functions"):
        tool = _decoded(each)
        tool = tool.get("function", tool)
        parameters = _decoded(tool.get("parameters") or tool.get("input_schema"))
        gaps["tool definitions without their parameters"] += parameters is None
        tools.append(tool_definition(tool, parameters))
    return tools or None
