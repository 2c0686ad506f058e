"""A list of messages in OpenAI's or Anthropic's form, or an object or a data set's row with one."""

import json
from contextlib import suppress
from typing import Any

from rig.logs.builder import Builder
from rig.logs.formats import Document
from rig.logs.trace import Trace
from rig.wire import ANTHROPIC, body_of, wire_of
from rig.wire.anthropic import has_thinking

COLUMNS = ("messages", "trajectory", "conversations", "conversation")
ROLES = {"ai": "assistant", "gpt": "assistant", "observation": "tool"}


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
    log.add_all(pieces)
    log.trace.binds_thinking = wire is ANTHROPIC and has_thinking(body)
    log.answered_by(row.get("model"))
    log.trace.may_be_snapshot = True
    return log.finish()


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
