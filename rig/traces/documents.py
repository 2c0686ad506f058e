"""The formats that hold a list of messages: mini-swe-agent, SWE-agent, ATIF and OpenAI messages."""

from collections.abc import Iterator
from typing import Any

from rig.policies.history import Action
from rig.traces.builder import Builder, clean_message, count, openai_usage, text_of, tool_call
from rig.traces.trace import Trace


def read_messages(data: Any) -> Trace:
    log = Builder()
    document = data if isinstance(data, dict) else {"messages": data}
    log.trace.tools = document.get("tools") or None
    messages = [clean_message(raw, log.gaps) for raw in document["messages"]]
    # Where tools are called, a user message is a person's, even after a block of code.
    text_actions = not any("tool_calls" in message for message in messages)
    for message in messages:
        log.add(message, text_actions=text_actions)
    return log.finish()


class MessageLines:
    """One conversation with a message on each line. `feed` it each, then take its `traces`."""

    def __init__(self) -> None:
        self._messages: list[dict[str, Any]] = []

    def feed(self, line: dict[str, Any]) -> None:
        self._messages.append({**line, "role": line["role"]})

    def traces(self) -> Iterator[Trace]:
        yield read_messages(self._messages)


def read_mini(data: dict[str, Any]) -> Trace:
    log, info = Builder(), data.get("info") or {}
    log.trace.tools, log.trace.preload = info.get("tools"), info.get("preload") or ""
    log.trace.id = data.get("instance_id") or ""
    for raw in data["messages"]:
        if raw["role"] == "exit":
            continue
        extra = raw.get("extra") or {}
        response = extra["response"] if isinstance(extra.get("response"), dict) else {}
        usage = openai_usage(response.get("usage"))
        answered = (response.get("choices") or [{}])[0].get("message")
        message = clean_message(raw, log.gaps)
        if extra.get("interrupt_type") == "FormatError":
            log.dropped_reply(answered and clean_message(answered, log.gaps), usage)
            log.say("user", message["content"])
            continue
        if answered and "reasoning" not in message and answered.get("reasoning"):
            message["reasoning"] = text_of(answered["reasoning"], log.gaps)
        log.add(message, usage, text_actions=True)
        if "command" in extra and "raw_output" in extra:  # the rig's own say exactly
            action = Action(extra["command"], extra["returncode"], extra["raw_output"])
            log.trace.actions[len(log.trace.messages) - 1] = action
    made = count(info.get("model_stats") or {}, "api_calls") or 0
    if made > len(log.trace.turns):
        log.gaps["calls that failed and left no message, not counted"] += made - len(
            log.trace.turns
        )
    return log.finish()


def read_swe_agent(data: dict[str, Any]) -> Trace:
    log, action = Builder(), None
    for raw in data["history"]:
        message = clean_message(raw, log.gaps)
        if message["role"] == "assistant":
            log.reply(message, is_call=not raw.get("is_demo"))
            action = None if raw.get("is_demo") else raw.get("action") or ""
        elif message["role"] == "user" and log.last_reply and action is not None:
            log.observe(action.strip(), message["content"])
        else:
            log.add(message)  # its call ids repeat, so results go by position
            if raw.get("is_demo"):
                log.trace.actions.pop(len(log.trace.messages) - 1, None)
    return log.finish()


def read_atif(data: dict[str, Any]) -> Trace:
    log = Builder()
    log.trace.tools = (data.get("agent") or {}).get("tool_definitions") or None
    for step in data["steps"]:
        text = text_of(step.get("message"), log.gaps)
        results = (step.get("observation") or {}).get("results") or []
        if subagents := sum(len(r.get("subagent_trajectory_ref") or ()) for r in results):
            log.gaps["sub-agents' trajectories, not followed"] += subagents
        if step["source"] != "agent":
            log.say("system" if step["source"] == "system" else "user", text)
            results = [result for result in results if result.get("content")]
        else:
            calls = [
                tool_call(call["tool_call_id"], call["function_name"], call.get("arguments"))
                for call in step.get("tool_calls") or ()
            ]
            raw = {"role": "assistant", "content": text, "tool_calls": calls}
            message = clean_message(raw | {"reasoning": step.get("reasoning_content")}, log.gaps)
            usage = openai_usage(step.get("metrics"))
            log.reply(message, usage, is_call=not step.get("is_copied_context"))
        for result in results:
            output = text_of(result.get("content"), log.gaps)
            if step.get("tool_calls"):
                log.result(result.get("source_call_id"), output)
            else:
                log.observe("", output)
    if data.get("continued_trajectory_ref"):
        log.gaps["continuations after a summary, each taken as a trajectory of its own"] += 1
    return log.finish()
