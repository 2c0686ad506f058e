"""The Agent Trajectory Interchange Format."""

from typing import Any

from rig.workloads.traces.builder import (
    RESTARTED,
    Builder,
    clean_message,
    openai_usage,
    text_of,
    time_of,
    tool_call,
)
from rig.workloads.traces.formats import Document
from rig.workloads.traces.trace import Trace


def read_atif(data: dict[str, Any]) -> Trace:
    log = Builder()
    log.trace.tools = (data.get("agent") or {}).get("tool_definitions") or None
    for step in data["steps"]:
        # A step has one time, so the pause before it includes the model's own.
        log.now_s = log.asked_s = time_of(step.get("timestamp"))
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
        log.gaps[RESTARTED] += 1
    return log.finish()


FORMAT = Document(
    lambda data: "steps" in data and str(data.get("schema_version")).startswith("ATIF"), read_atif
)
