"""The Agent Trajectory Interchange Format."""

from pathlib import PurePath
from typing import Any

from rig.logs.builder import Builder, time_of
from rig.logs.formats import Document
from rig.logs.trace import Trace
from rig.wire.chat import openai_usage
from rig.wire.parts import assistant_message, text_of, tool_call

Step = dict[str, Any]


def read_atif(data: dict[str, Any]) -> list[Trace]:
    logs = [log := Builder()]
    embedded = {each.get("trajectory_id"): each for each in data.get("subagent_trajectories") or ()}
    for step in data["steps"]:
        results = (step.get("observation") or {}).get("results") or []
        refs = [ref for result in results for ref in result.get("subagent_trajectory_ref") or ()]
        replaces = ((step.get("extra") or {}).get("context_management") or {}).get("boundary")
        log.answered_by(step.get("model_name") or (data.get("agent") or {}).get("model_name"))
        if replaces != "replace":
            _add_step(log, step, results)
        for ref in refs:
            if child := embedded.pop(ref.get("trajectory_id"), None):
                for trace in read_atif(child):
                    log.add_child(trace)
            else:
                name = PurePath(ref.get("trajectory_path") or "").name
                log.trace.refers.append((len(log.trace.turns), [name]))
        if replaces == "replace":
            logs.append(log := _after_compaction(log, step, results))
    for child in embedded.values():  # no step says when these ran
        for trace in read_atif(child):
            log.add_child(trace)
    for log in logs:
        log.trace.tools = (data.get("agent") or {}).get("tool_definitions") or None
    return [log.finish() for log in logs]


def _add_step(log: Builder, step: Step, results: list[Step]) -> None:
    # A step has one time, so the pause before it includes the model's own.
    log.now_s = log.asked_s = time_of(step.get("timestamp"))
    text = text_of(step.get("message"), log.gaps)
    if step["source"] != "agent":
        log.say("system" if step["source"] == "system" else "user", text)
        results = [result for result in results if result.get("content")]
    else:
        calls = [
            tool_call(call["tool_call_id"], call["function_name"], call.get("arguments"))
            for call in step.get("tool_calls") or ()
        ]
        message = assistant_message(text, text_of(step.get("reasoning_content"), log.gaps), calls)
        made = 1 if step.get("llm_call_count") is None else step["llm_call_count"]
        log.gaps["calls that share a step with another, not counted"] += max(0, made - 1)
        metrics = step.get("metrics") or {}
        usage = openai_usage((metrics.get("extra") or {}) | metrics) if made == 1 else None
        log.trace.after_summary |= bool(step.get("is_copied_context"))
        log.reply(message, usage, is_call=made > 0 and not step.get("is_copied_context"))
    for result in results:
        output = text_of(result.get("content"), log.gaps)
        if step.get("tool_calls"):
            log.result(result.get("source_call_id"), output)
        else:
            log.observe("", output)


def _after_compaction(before: Builder, step: Step, results: list[Step]) -> Builder:
    """The system prompt stays, and the step's observation takes the place of all the rest."""
    log = Builder()
    log.trace.after_summary = True
    for message in before.trace.messages[:1]:
        if message["role"] == "system":
            log.say("system", message["content"])
    summary = "\n".join(text_of(result.get("content"), log.gaps) for result in results)
    log.say("user", summary or text_of(step.get("message"), log.gaps))
    return log


FORMAT = Document(
    lambda data: "steps" in data and str(data.get("schema_version")).startswith("ATIF"), read_atif
)
