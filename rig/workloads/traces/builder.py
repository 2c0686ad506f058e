"""Puts a trace together from messages in the forms that logs hold."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from typing import Any

from rig.core.messages import Action, Message
from rig.workloads.traces.trace import Trace, Turn, Usage

TEXT_ACTION = re.compile(
    r"```(?:mswea_bash_command|bash|sh)?[ \t]*\r?\n(.*?)\n```"
    r"|<function=[^>]*>(?:\s*<parameter=command>(.*?)</parameter>)?",
    re.DOTALL,
)
EXIT_STATUS = re.compile(r"(?:<returncode>|exited with code |Exit code:? |\"exit_code\":)(-?\d+)")
WRAPPED_OUTPUT = re.compile(r"<returncode>-?\d+</returncode>\s*<output>\n?(.*)</output>", re.DOTALL)
RESTARTED = "continuations after a summary, each taken as a trajectory of its own"
ROLES = {"developer": "system", "function": "tool", "human": "user"}


def text_of(content: Any, gaps: Counter[str]) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    texts = []
    for part in content if isinstance(content, list) else [content]:
        if isinstance(text := part if isinstance(part, str) else part.get("text"), str):
            texts.append(text)
        else:
            gaps[f"parts of type '{part.get('type')}', left out"] += 1
    return "\n".join(texts)


def tool_call(call_id: Any, name: str, arguments: Any) -> dict[str, Any]:
    text = arguments if isinstance(arguments, str) else json.dumps(arguments or {})
    return {"id": str(call_id), "type": "function", "function": {"name": name, "arguments": text}}


def clean_message(raw: dict[str, Any], gaps: Counter[str]) -> Message:
    """An OpenAI-style message with only what a model is sent, and a string as its content."""
    role = ROLES.get(raw["role"], raw["role"])
    if role not in ("system", "user", "assistant", "tool"):
        raise ValueError(f"the role {role!r} is unknown")
    message = {"role": role, "content": text_of(raw.get("content"), gaps)}
    if reasoning := raw.get("reasoning_content") or raw.get("reasoning"):
        message["reasoning"] = text_of(reasoning, gaps)
    legacy = [{"function": raw["function_call"]}] if raw.get("function_call") else []
    if calls := raw.get("tool_calls") or legacy:
        message["tool_calls"] = [
            tool_call(c.get("id") or i, c["function"]["name"], c["function"].get("arguments"))
            for i, c in enumerate(calls)
        ]
    if raw.get("tool_call_id") is not None:
        message["tool_call_id"] = str(raw["tool_call_id"])
    return message


def count(figures: dict[str, Any], name: str) -> int | None:
    if (value := figures.get(name)) is None:
        return None
    if not isinstance(value, int | float) or not 0 <= value < 2**53:
        raise ValueError(f"{name} must be a number of tokens, not {value!r:.40}")
    return int(value)


def openai_usage(usage: Any) -> Usage | None:
    if not isinstance(usage, dict) or (prompt := count(usage, "prompt_tokens")) is None:
        return None
    cached = count(usage.get("prompt_tokens_details") or {}, "cached_tokens")
    for name in ("prompt_cache_hit_tokens", "cache_read_input_tokens", "cached_tokens"):
        cached = count(usage, name) if cached is None else cached
    return Usage(prompt, cached, count(usage, "completion_tokens"))


def time_of(stamp: Any) -> float | None:
    """From Unix seconds or milliseconds, or from an ISO date."""
    with suppress(ValueError, TypeError, OverflowError):
        if math.isfinite(number := float(stamp)):
            return number / 1000 if number > 1e11 else number
    with suppress(ValueError, TypeError, OverflowError):
        return datetime.fromisoformat(stamp).timestamp()
    return None


def seconds_between(start_s: float | None, end_s: float | None) -> float | None:
    return None if start_s is None or end_s is None else max(0, end_s - start_s)


class Builder:
    def __init__(self) -> None:
        self.trace = Trace()
        self.gaps = self.trace.gaps
        self._open_calls: list[dict[str, Any]] = []
        self.now_s: float | None = None
        """The time of what is added next, where the log has one."""
        self.asked_s: float | None = None
        self._replied_s: float | None = None

    @property
    def last_reply(self) -> Message | None:
        """The last message, if it is the assistant's."""
        messages = self.trace.messages
        return messages[-1] if messages and messages[-1]["role"] == "assistant" else None

    def say(self, role: str, text: str) -> None:
        self._open_calls, self.asked_s = [], self.now_s
        self.trace.messages.append({"role": role, "content": text})

    def reply(self, message: Message, usage: Usage | None = None, is_call: bool = True) -> None:
        if is_call and self.trace.messages:
            self._add_turn(message, usage)
        elif is_call:
            self.gaps["replies before any prompt, not counted as calls"] += 1
        self.trace.messages.append(message)
        self._open_calls = list(message.get("tool_calls", ()))

    def add_to_reply(self, piece: Message) -> None:
        """For logs that write one reply as several lines."""
        reply = self.last_reply
        assert reply is not None
        self._replied_s = self.now_s
        for key in ("content", "reasoning"):
            if piece.get(key):
                reply[key] = "\n".join(filter(None, [reply.get(key), piece[key]]))
        if calls := piece.get("tool_calls"):
            reply.setdefault("tool_calls", []).extend(calls)
            self._open_calls += calls

    def dropped_reply(self, message: Message | None, usage: Usage | None) -> None:
        """A call whose reply the agent left out of its history."""
        self._add_turn(message, usage)
        if message is None:
            self.gaps["format errors without their reply, taken as one token"] += 1

    def result(self, call_id: Any, text: str, status: int | None = None) -> None:
        """A tool's result. Without an id, it answers the first call that is still open."""
        call = next((c for c in self._open_calls if call_id in (None, c["id"])), None)
        if call is None:
            self.gaps["tool results without their call, taken as user messages"] += 1
            self.observe("", text, status)
            return
        self._open_calls.remove(call)
        self.asked_s = self.now_s
        self._note_action(_command(call["function"]), text, status)
        self.trace.messages.append({"role": "tool", "tool_call_id": call["id"], "content": text})

    def observe(self, command: str, text: str, status: int | None = None) -> None:
        """The user message that answers a text action."""
        self._note_action(command, text, status)
        self.say("user", text)

    def add(self, message: Message, usage: Usage | None = None, text_actions: bool = False) -> None:
        """A clean message of any role."""
        role, text, reply = message["role"], message["content"], self.last_reply
        if role == "assistant":
            self.reply(message, usage)
        elif role == "tool":
            self.result(message.get("tool_call_id"), text)
        elif (
            role == "user"
            and text_actions
            and reply
            and (m := TEXT_ACTION.search(reply["content"]))
        ):
            self.observe((m[1] or m[2] or "").strip(), text)
        else:
            self.say(role, text)

    def finish(self) -> Trace:
        trace = self.trace
        if trace.turns and trace.messages[0]["role"] != "system":
            self.gaps["trajectories without their system prompt"] += 1
        if not trace.tools and any("tool_calls" in message for message in trace.messages):
            self.gaps["trajectories without their tool definitions"] += 1
        return trace

    def _add_turn(self, message: Message | None, usage: Usage | None) -> None:
        pause_s = seconds_between(self._replied_s, self.asked_s)
        self.trace.turns.append(Turn(len(self.trace.messages), message, usage, pause_s))
        self._replied_s, self.asked_s = self.now_s, None

    def _note_action(self, command: str, text: str, status: int | None) -> None:
        if status is None and (stated := EXIT_STATUS.search(text, 0, 300)):
            status = int(stated[1])
        wrapped = WRAPPED_OUTPUT.match(text)
        action = Action(command, status, wrapped[1] if wrapped else text)
        self.trace.actions[len(self.trace.messages)] = action


def _command(function: dict[str, Any]) -> str:
    with suppress(ValueError, AttributeError):
        arguments = json.loads(function["arguments"])
        command = arguments.get("command") or arguments.get("cmd")
        if isinstance(command, list) and command:  # ["bash", "-lc", "ls"]
            return str(command[-1])
        if isinstance(command, str):
            return command
    return f"{function['name']} {function['arguments']}"


def assistant_message(
    text: str = "", reasoning: str = "", calls: Iterable[dict[str, Any]] = ()
) -> Message:
    optional = {"reasoning": reasoning, "tool_calls": list(calls)}
    return {"role": "assistant", "content": text} | {k: v for k, v in optional.items() if v}
