"""A list of messages in OpenAI's or Anthropic's form, or an object or a data set's row with one."""

import json
import re
from contextlib import suppress
from typing import Any

from rig.core.messages import Usage
from rig.logs.builder import Builder, time_of
from rig.logs.formats import Document
from rig.logs.trace import Trace
from rig.wire import ANTHROPIC, RESPONSES, body_of, wire_of
from rig.wire.anthropic import has_thinking, other_passes
from rig.wire.chat import openai_usage
from rig.wire.parts import Json, count

COLUMNS = ("messages", "trajectory", "conversations", "conversation")
ROLES = {"ai": "assistant", "gpt": "assistant", "observation": "tool"}
CLAUDE = re.compile("claude|sonnet|opus|haiku")


def unpacked(value: Any) -> Any:
    """A table often holds a nested value as JSON text."""
    if isinstance(value, str) and value[:1] in ("[", "{"):
        with suppress(ValueError):
            return json.loads(value)
    return value


def read_messages(data: Any) -> Trace:
    log, row = Builder(), data if isinstance(data, dict) else {"messages": data}
    if not isinstance(listed := unpacked(row[_column(row) or "messages"]), list):
        raise ValueError("its messages are not a list, or JSON text of one")
    items = [_in_usual_keys(unpacked(raw)) for raw in listed]
    tools = [_without_nulls(unpacked(tool)) for tool in unpacked(row.get("tools")) or ()]
    body = body_of(items) | {"tools": tools}
    wire = wire_of(body | {"system": row.get("system")})
    log.trace.id, log.trace.tools = str(row.get("instance_id") or ""), wire.tools(body)
    pieces = wire.pieces(body | {key: row.get(key) for key in ("system", "instructions")}, log.gaps)
    log.trace.binds_thinking = wire is ANTHROPIC and has_thinking(body)
    log.answered_by(row.get("model"))
    # Where tools are called, a user message is a person's, even after a block of code.
    text_actions = not any("tool_calls" in piece.message for piece in pieces)
    apart = {_provider(raw) for raw in items if (counts := _clines(raw))[1] > counts[0]}
    for piece in pieces:
        raw = piece.holder or (piece.raw if isinstance(piece.raw, dict) else {})
        log.now_s = time_of(raw.get("ts") or raw.get("timestamp"))
        about = raw.get("modelInfo") or {}
        log.answered_by(raw.get("model") or about.get("modelId") or about.get("id"))
        usage = _usage(raw) or _clines_usage(raw, log.model, _provider(raw) in apart)
        if isinstance(raw.get("usage"), dict):
            log.trace.asides += other_passes(raw | {"model": log.model}, log.now_s)
        log.add(piece.message, usage, text_actions, 1 if piece.failed else None)
    log.trace.may_be_snapshot = True
    return log.finish()


def _usage(raw: Json) -> Usage | None:
    if not isinstance(usage := unpacked(raw.get("usage")), dict):
        return None
    wire = RESPONSES if usage.get("input_tokens_details") else ANTHROPIC
    found = openai_usage(usage) or wire.usage({"usage": usage})
    return found if found and found.prompt_tokens else None


def _provider(raw: Json) -> object:
    return (raw.get("modelInfo") or {}).get("providerId")


def _clines(raw: Json) -> list[int]:
    tokens = metrics.get("tokens") if isinstance(metrics := raw.get("metrics"), dict) else None
    tokens = tokens if isinstance(tokens, dict) else {}
    return [count(tokens, name) or 0 for name in ("prompt", "cached", "completion")]


def _clines_usage(raw: Json, model: str | None, apart: bool) -> Usage | None:
    """Most of Cline's providers count `cached` apart from `prompt`, which shows once it is the
    larger. It is the sum of reads and writes, so where both are counted, neither is known."""
    prompt, cached, output = _clines(raw)
    has_writes = cached and (not prompt or CLAUDE.search(model or ""))
    prompt += cached * apart
    return Usage(prompt, None if has_writes else cached, output) if prompt else None


def _column(row: dict[str, Any]) -> str | None:
    return next((column for column in COLUMNS if row.get(column)), None)


def _in_usual_keys(raw: dict[str, Any]) -> dict[str, Any]:
    raw = {key: value for key, value in raw.items() if value is not None}
    if "role" not in raw and "from" not in raw:
        return raw
    role = raw.get("role") or raw["from"]
    text = next(
        (raw[key] for key in ("content", "text", "value", "system_prompt") if raw.get(key)), ""
    )
    return (
        raw
        | {"role": ROLES.get(role, role), "content": text}
        | ({"tool_calls": unpacked(raw["tool_calls"])} if "tool_calls" in raw else {})
    )


def _without_nulls(value: Any) -> Any:
    """Parquet gives each tool the parameters of all the others, as nulls."""
    if not isinstance(value, dict):
        return value
    return {k: _without_nulls(v) for k, v in value.items() if v is not None or k == "default"}


FORMAT = Document(lambda data: "messages" in data or bool(_column(data)), read_messages, True)
