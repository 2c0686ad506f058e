"""mini-swe-agent's trajectories, which are also the rig's own."""

from typing import Any

from rig.core.messages import Action
from rig.workloads.traces.builder import (
    Builder,
    clean_message,
    count,
    openai_usage,
    seconds_between,
    text_of,
    time_of,
)
from rig.workloads.traces.formats import Document
from rig.workloads.traces.trace import Trace


def read_mini(data: dict[str, Any]) -> Trace:
    log, info = Builder(), data.get("info") or {}
    log.trace.tools, log.trace.preload = info.get("tools"), info.get("preload") or ""
    log.trace.id = data.get("instance_id") or ""
    for raw in data["messages"]:
        if raw["role"] == "exit":
            continue
        extra = raw.get("extra") or {}
        log.now_s = time_of(extra.get("timestamp", raw.get("timestamp")))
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
    for turn, pause_s in zip(log.trace.turns, info.get("pauses_s") or (), strict=False):
        turn.pause_s = seconds_between(0, pause_s)  # as a replay or a prediction stores them
    made = count(info.get("model_stats") or {}, "api_calls") or 0
    if made > len(log.trace.turns):
        log.gaps["calls that failed and left no message, not counted"] += made - len(
            log.trace.turns
        )
    return log.finish()


FORMAT = Document(
    lambda data: (
        "messages" in data and str(data.get("trajectory_format")).startswith("mini-swe-agent")
    ),
    read_mini,
)
