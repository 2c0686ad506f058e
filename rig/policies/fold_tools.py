import json

from rig.core.messages import Message
from rig.policies.history import History


def fold_tools(history: History, at: str = "head") -> list[Message]:
    """Send a tool as its name until it is first used, and then define it at the prompt's `at`.

    At the head it takes its usual place, before all messages. At the end it follows its result.
    """
    if at not in ("head", "end"):
        raise ValueError("at is head or end")
    whole = {tool.get("function", tool)["name"]: tool for tool in history.tools}
    messages, used, last_turn = list(history), set(), max(history.turns, default=0)
    for i in history.observations:
        if (name := history.actions[i].tool) in whole and name not in used:
            used.add(name)
            if i > last_turn:
                history.mark("a tool's unfolding")
            if at == "end":
                text = f"{history[i]['content']}\n\nThis tool: {json.dumps(whole[name])}"
                messages[i] = {**messages[i], "content": text}
    history.tools = [
        tool
        if at == "head" and name in used
        else {
            "type": "function",
            "function": {
                "name": name,
                "description": "",
                "parameters": {"type": "object", "properties": {}},
            },
        }
        for name, tool in whole.items()
    ]
    return messages
