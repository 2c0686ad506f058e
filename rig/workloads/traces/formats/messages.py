"""A list of OpenAI messages, or an object that holds one."""

from typing import Any

from rig.workloads.traces.builder import Builder, clean_message
from rig.workloads.traces.formats import Document
from rig.workloads.traces.trace import Trace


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


FORMAT = Document(lambda data: "messages" in data, read_messages, general=True)
