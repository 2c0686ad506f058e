"""Puts a recording into the form in which a run's folder keeps it."""

from typing import Any

from rig.core.messages import Message
from rig.logs.formats.mini_swe_agent import billed_part
from rig.logs.trace import Trace


def stored_trajectory(trace: Trace, with_counts: bool) -> dict[str, Any]:
    """Returns a recording in mini-swe-agent's form, from which it can be predicted again."""
    documents = []
    for conversation in trace.conversations:
        document = _stored_conversation(conversation)
        if conversation.parent:
            document |= {"name": conversation.name, "parent": conversation.parent}
        if with_counts:
            document["info"]["billed"] = billed_part(conversation)
        documents.append(document)
    main, *others = documents
    if others:
        main |= {"conversations": others, "order": trace.order}
    return main


def _stored_conversation(trace: Trace) -> dict[str, Any]:
    """Returns one conversation in mini-swe-agent's form, without its counts or its sub-agents."""
    info: dict[str, Any] = {
        "tools": trace.tools,
        "preload": trace.preload,
        "pauses_s": [turn.pause_s for turn in trace.turns],
    }
    if trace.binds_thinking:
        info["binds_thinking"] = True
    if trace.ends_in_summary:
        info["ends_in_summary"] = True
    if trace.compaction and not trace.copied_last:
        info["seen_compaction"] = trace.compaction._asdict()
    messages = messages_with_last_reply(trace)
    turns = [(turn.history, turn.reply) for turn in trace.turns]
    replies = [(i, message) for i, message in enumerate(messages) if message["role"] == "assistant"]
    if turns != replies:
        # Some call left no reply in the history, or some reply was no call.
        info["turns"] = turns
    for i, action in trace.actions.items():
        if messages[i]["role"] == "user":
            # Nothing else may show that this message is an observation.
            extra = {
                "command": action.command,
                "returncode": action.exit_status,
                "raw_output": action.output,
            }
            messages[i] = messages[i] | {"extra": extra}
    return {"trajectory_format": "mini-swe-agent-1.1", "info": info, "messages": messages}


def messages_with_last_reply(trace: Trace) -> list[Message]:
    """Returns a new list of all messages. A loaded trace's own list ends before the last reply."""
    messages = list(trace.messages)
    if trace.turns and trace.turns[-1].reply:
        messages.append(trace.turns[-1].reply)
    return messages
