"""The three forms in which agents send a conversation, each to and from the rig's own messages."""

from typing import Any

from rig.wire.anthropic import Anthropic
from rig.wire.base import Wire
from rig.wire.chat import Chat
from rig.wire.responses import Responses

CHAT, ANTHROPIC, RESPONSES = Chat(), Anthropic(), Responses()
ANTHROPIC_BLOCKS = {"tool_use", "tool_result", "redacted_thinking"}


def wire_of(body: dict[str, Any]) -> Wire:
    """The form of a request's body, where no address tells it."""
    if "messages" not in body:
        return RESPONSES
    if body.get("system") or any("input_schema" in tool for tool in body.get("tools") or ()):
        return ANTHROPIC
    if any(raw.get("tool_calls") or raw.get("role") == "tool" for raw in body["messages"]):
        return CHAT
    contents = (raw.get("content") for raw in body["messages"])
    blocks = (b for each in contents if isinstance(each, list) for b in each if isinstance(b, dict))
    found = any(b.get("type") in ANTHROPIC_BLOCKS or "thinking" in b for b in blocks)
    return ANTHROPIC if found else CHAT


def body_of(items: list[dict[str, Any]]) -> dict[str, Any]:
    """The body of a request that holds nothing but these messages, or these items of Responses."""
    responses = any(
        item.get("object") == "response" or ("role" not in item and "type" in item)
        for item in items
    )
    return {"input" if responses else "messages": items}


def wire_of_response(response: dict[str, Any]) -> Wire:
    """A gateway may answer in another form than it was asked in."""
    return CHAT if "choices" in response else RESPONSES if "output" in response else ANTHROPIC
