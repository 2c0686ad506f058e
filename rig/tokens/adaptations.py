"""Changes that let a strict chat template render a log which was made with another model."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from rig.core.messages import Message

Messages = list[Message]


class Verbatim(str):
    """Arguments that a template is to be given as the text that they are."""


@dataclass(frozen=True)
class Adaptation:
    what: str
    """What the template refuses, and what is done about it."""
    example: Messages
    """It is used if a template refuses this, and takes it once it is adapted."""
    apply: Callable[[Messages], Messages]

    def changes(self, messages: Messages) -> bool:
        if self.apply is _arguments_as_text:
            return any("tool_calls" in message for message in messages)
        return self.apply(messages) != messages


def _each_call(messages: Messages, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Messages:
    return [
        {**m, "tool_calls": list(map(change, m["tool_calls"]))} if m.get("tool_calls") else m
        for m in messages
    ]


def _arguments_as_text(messages: Messages) -> Messages:
    def change(call: dict[str, Any]) -> dict[str, Any]:
        arguments = Verbatim(call["function"]["arguments"])
        return {**call, "function": {**call["function"], "arguments": arguments}}

    return _each_call(messages, change)


def _ids_of_nine(messages: Messages) -> Messages:
    def nine(call_id: str) -> str:
        return call_id[-9:].rjust(9, "0")

    return [
        {**m, "tool_call_id": nine(m["tool_call_id"])} if "tool_call_id" in m else m
        for m in _each_call(messages, lambda call: {**call, "id": nine(call["id"])})
    ]


def _text_into_thinking(messages: Messages) -> Messages:
    return [
        {**m, "content": "", "reasoning": f"{m['reasoning']}\n\n{m['content']}"}
        if m.get("tool_calls") and m.get("reasoning") and m["content"]
        else m
        for m in messages
    ]


def _one_system_message(messages: Messages) -> Messages:
    if all(message["role"] != "system" for message in messages[1:]):
        return messages
    text = "\n\n".join(m["content"] for m in messages if m["role"] == "system" and m["content"])
    return [_said("system", text), *(m for m in messages if m["role"] != "system")]


def _users_joined(messages: Messages) -> Messages:
    joined: Messages = []
    for role, group in groupby(messages, lambda message: message["role"]):
        run = list(group)
        joined += [_said(role, "\n\n".join(m["content"] for m in run))] if role == "user" else run
    return joined


def _system_as_user(messages: Messages) -> Messages:
    if all(message["role"] != "system" for message in messages):
        return messages
    return _users_joined([{**m, "role": "user"} if m["role"] == "system" else m for m in messages])


def _one_call_at_a_time(messages: Messages) -> Messages:
    split: Messages = []
    later: dict[str, Any] = {}
    for message in messages:
        if (calls := message.get("tool_calls") or [])[1:]:
            later = {call["id"]: call for call in calls[1:]}
            message = {**message, "tool_calls": calls[:1]}
        elif call := later.pop(message.get("tool_call_id", ""), None):
            split.append({"role": "assistant", "content": "", "tool_calls": [call]})
        split.append(message)
    return split


def _said(role: str, text: str = "Go on.") -> Message:
    return {"role": role, "content": text}


def _calling(*ids: str, text: str = "", **more: str) -> Messages:
    function = {"name": "bash", "arguments": '{"command": "ls"}'}
    calls = [{"id": each, "type": "function", "function": function} for each in ids]
    results = [_said("tool") | {"tool_call_id": each} for each in ids]
    return [_said("user"), _said("assistant", text) | {"tool_calls": calls, **more}, *results]


ADAPTATIONS = [
    Adaptation(
        "a tool's arguments as an object, so it is given them as text.",
        _calling("call00001"),
        _arguments_as_text,
    ),
    Adaptation(
        "call ids of other lengths than nine, so each keeps its last nine characters, as in vLLM, "
        "or is padded.",
        _calling("call_of_any_length"),
        _ids_of_nine,
    ),
    Adaptation(
        "both text and thinking beside a tool call, so the text is counted as thinking.",
        _calling("call00001", text="Looking.", reasoning="Hm."),
        _text_into_thinking,
    ),
    Adaptation(
        "several tool calls in one reply, so each is counted as a reply of its own.",
        _calling("call00001", "call00002"),
        _one_call_at_a_time,
    ),
    Adaptation(
        "a system message, so it is counted with the user's.",
        [_said("system"), _said("user")],
        _system_as_user,
    ),
    Adaptation(
        "a second system message, so all are merged into the first, as vLLM does for developer "
        "messages. One that comes late then breaks the cache.",
        [_said("system"), _said("user"), _said("assistant"), _said("system"), _said("user")],
        _one_system_message,
    ),
    Adaptation(
        "two user messages in a row, so they are joined.",
        [_said("user"), _said("user")],
        _users_joined,
    ),
]
