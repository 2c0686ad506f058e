"""Stand-ins for the providers, which refuse what those refuse, and an agent for each form.

The rules are those of their documentation: thinking that is bound to all before it, a result for
each tool call, no empty block, and at most four breakpoints.
"""

import json
from hashlib import sha256

from starlette.requests import Request
from starlette.responses import JSONResponse

BETA = "thinking-binding-controls-2026-08-01"
CLAUDE = "claude-opus-5-5"
MARKS = ("cache_control", "prompt_cache_breakpoint")
SCHEMA = {"type": "object", "properties": {"command": {"type": "string"}}}
UNBOUND = "Invalid `signature` in `thinking` block. The block is bound to a different conversation."


class Invalid(Exception):
    pass


def need(condition, reason):
    if not condition:
        raise Invalid(reason)


def objects_in(value):
    if isinstance(value, dict):
        yield value
    for item in (
        value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    ):
        yield from objects_in(item)


def count_marks(body):
    return sum(any(key in each for key in MARKS) for each in objects_in(body))


def signed(value):
    """Breakpoints are not signed, and a text is the same as a string and as one block."""
    if isinstance(value, list):
        items = list(map(signed, value))
        return items[0]["text"] if len(items) == 1 and "text" in items[0] else items
    if isinstance(value, dict):
        return {key: signed(item) for key, item in value.items() if key not in MARKS}
    return value


class Prefix:
    def __init__(self, *opening):
        self._hash = sha256()
        self.add(list(filter(None, opening)))

    def add(self, value):
        self._hash.update(json.dumps(signed(value), sort_keys=True).encode())

    @property
    def signature(self):
        return self._hash.hexdigest()


class Provider:
    """An ASGI application. It calls two tools in each reply, unless asked for a summary."""

    def __init__(self, knows_drop_block=True):
        self.knows_drop_block, self.refusals, self.calls = knows_drop_block, [], 0

    async def __call__(self, scope, receive, send):
        request = Request(scope, receive)
        body, self.calls = await request.json(), self.calls + 1
        form = getattr(self, scope["path"].rpartition("/")[2])
        try:
            need(count_marks(body) <= 4, "at most four breakpoints")
            texts = (each["text"] for each in objects_in(body) if "text" in each)
            need(all(text.strip() for text in texts), "a text block is empty")
            response = JSONResponse(form(body, request.headers))
        except Invalid as error:
            self.refusals.append(str(error))
            response = JSONResponse({"error": {"message": str(error)}}, 400)
        await response(scope, receive, send)

    def _commands(self, last):
        said = json.dumps(last)
        if any(asked in said for asked in ("Summarize the work", "handover notes", "Now report")):
            return []
        program = "ls" if "Fix it." in said else "cat"
        return [(f"id{self.calls}{side}", {"command": f"{program} {side}.py"}) for side in "ab"]

    def messages(self, body, headers):
        binding = (body.get("thinking") or {}).get("block_binding")
        allowed = self.knows_drop_block and BETA in headers.get("anthropic-beta", "")
        need(allowed or not binding, "invalid beta flag")
        prefix, asked, dropped = Prefix(body.get("system"), body.get("tools")), [], []
        need(body["messages"][-1]["role"] != "assistant", "it must not end in a reply")
        for i, message in enumerate(body["messages"]):
            content = message.get("content") or []
            need(content or message.get("output_config"), "a message is empty")
            blocks = content if isinstance(content, list) else [{"type": "text", "text": content}]
            answered = [block["tool_use_id"] for block in blocks if block["type"] == "tool_result"]
            need(answered == asked, "each tool_use needs its tool_result in the next message")
            asked = [block["id"] for block in blocks if block["type"] == "tool_use"]
            if blocks and blocks[0].get("signature", prefix.signature) != prefix.signature:
                need(binding == {"prefix_mismatch_behavior": "drop_block"}, UNBOUND)
                dropped.append({"type": "thinking_dropped", "path": f"messages.{i}.content.0"})
                blocks = blocks[1:]
            prefix.add(message | {"content": blocks})
        thought = {
            "type": "thinking",
            "thinking": f"Thought {self.calls}.",
            "signature": prefix.signature,
        }
        uses = [
            {"type": "tool_use", "id": name, "name": "bash", "input": arguments}
            for name, arguments in self._commands(body["messages"][-1])
        ]
        return {
            "id": f"msg_{self.calls}",
            "content": [thought, {"type": "text", "text": "I look."}, *uses],
            "usage": {"input_tokens": 36, "cache_read_input_tokens": 64, "output_tokens": 7},
            "input_transformations": dropped,
        }

    def completions(self, body, headers):
        """As a gateway to Claude does, it gives the thinking in a field of its own."""
        prefix, asked = Prefix(body.get("tools")), []
        for message in body["messages"]:
            need(message.get("content") or message.get("tool_calls"), "a message is empty")
            if message["role"] == "tool":
                need(asked and asked.pop(0) == message["tool_call_id"], "a result has no call")
            else:
                need(not asked, "a tool call has no result")
                asked = [call["id"] for call in message.get("tool_calls") or ()]
            for block in message.get("thinking_blocks") or ():
                need(block["signature"] == prefix.signature, UNBOUND)
            prefix.add(message)
        need(not asked, "a tool call has no result")
        calls = [
            {
                "id": name,
                "type": "function",
                "function": {"name": "bash", "arguments": json.dumps(a)},
            }
            for name, a in self._commands(body["messages"][-1])
        ]
        reply = {"role": "assistant", "content": "I look.", "tool_calls": calls}
        reply["thinking_blocks"] = [{"thinking": "Hm.", "signature": prefix.signature}]
        usage = {"prompt_tokens": 100, "completion_tokens": 7, "cached_tokens": 64}
        return {"choices": [{"message": reply}], "usage": usage}

    def responses(self, body, headers):
        items = body["input"]
        calls, results = (
            [item["call_id"] for item in items if item.get("type") == kind]
            for kind in ("function_call", "function_call_output")
        )
        need(calls == results, "each function call needs its output")
        thoughts = set()
        for item, following in zip(items, [*items[1:], {}], strict=True):
            kind, _, number = item.get("id", "").partition("_")
            if kind == "rs":
                need(following.get("id", "").endswith(f"_{number}"), "reasoning without its item")
                thoughts.add(number)
            need(not number or number in thoughts, "an item without its reasoning")
            need(item.get("content", True), "a message is empty")
        text = [{"type": "output_text", "text": "I look."}]
        output = [
            {
                "type": "reasoning",
                "id": f"rs_{self.calls}",
                "summary": [],
                "encrypted_content": "x",
            },
            {"type": "message", "id": f"msg_{self.calls}", "role": "assistant", "content": text},
        ]
        output += [
            {"type": "function_call", "id": f"fc{name}_{self.calls}", "call_id": name}
            | {"name": "bash", "arguments": json.dumps(arguments)}
            for name, arguments in self._commands(items[-1])
        ]
        usage = {"input_tokens": 100, "output_tokens": 7}
        usage["input_tokens_details"] = {"cached_tokens": 64}
        return {"id": f"resp_{self.calls}", "output": output, "usage": usage}


def output_of(call_id):
    """Some begin with white space, which a cut may leave alone."""
    return "\n" * 300 * call_id.endswith("b") + f"{call_id} is a line of source\n" * 12


def marked(items, key, mark):
    """With a breakpoint on the last part of the last two that have parts."""
    items = list(items)
    for i in [
        i for i, item in enumerate(items) if item.get(key) and item.get("role") != "assistant"
    ][-2:]:
        items[i] = items[i] | {key: [*items[i][key][:-1], items[i][key][-1] | mark]}
    return items


class AnthropicAgent:
    path = "/v1/messages"
    mark = {"cache_control": {"type": "ephemeral"}}
    effort = {"role": "system", "content": [], "output_config": {"effort": "low"}}

    def __init__(self, model=CLAUDE):
        self.model = model
        self.history = [{"role": "user", "content": [{"type": "text", "text": "Fix it."}]}]

    def body(self):
        return {
            "model": self.model,
            "max_tokens": 99,
            "thinking": {"type": "adaptive"},
            "system": [{"type": "text", "text": "Be brief.", **self.mark}],
            "tools": [
                {"name": "bash", "description": "Runs.", "input_schema": SCHEMA, **self.mark}
            ],
            "messages": marked(self.history, "content", self.mark),
        }

    def take(self, answer):
        ids = [block["id"] for block in answer["content"] if block["type"] == "tool_use"]
        results = [
            {
                "type": "tool_result",
                "tool_use_id": each,
                "content": [{"type": "text", "text": output_of(each)}],
            }
            for each in ids
        ]
        self.history += [
            {"role": "assistant", "content": answer["content"]},
            {"role": "user", "content": results},
        ]
        self.history += [self.effort] * (len(self.history) == 7)


class ChatAgent(AnthropicAgent):
    path = "/v1/chat/completions"
    mark = {"prompt_cache_breakpoint": {"mode": "explicit"}}

    def body(self):
        function = {"name": "bash", "description": "Runs.", "parameters": SCHEMA}
        tools = [{"type": "function", "function": function}]
        return {
            "model": self.model,
            "tools": tools,
            "messages": marked(self.history, "content", self.mark),
        }

    def take(self, answer):
        self.history.append(reply := answer["choices"][0]["message"])
        self.history += [
            {
                "role": "tool",
                "tool_call_id": call["id"],
                "content": [{"type": "text", "text": output_of(call["id"])}],
            }
            for call in reply["tool_calls"]
        ]


class ResponsesAgent(ChatAgent):
    path = "/v1/responses"
    effort = {"type": "configuration_update", "reasoning": {"effort": "low"}}

    def __init__(self, model="gpt-5.6"):
        tool = {"type": "function", "name": "bash", "description": "Runs.", "parameters": SCHEMA}
        self.model = model
        self.history = [
            {"type": "additional_tools", "role": "developer", "tools": [tool]},
            {"role": "user", "content": [{"type": "input_text", "text": "Fix it."}]},
        ]

    def body(self):
        return {"model": self.model, "input": marked(self.history, "output", self.mark)}

    def take(self, answer):
        self.history += answer["output"]
        self.history += [
            {"type": "function_call_output", "call_id": item["call_id"]}
            | {"output": [{"type": "input_text", "text": output_of(item["call_id"])}]}
            for item in answer["output"][2:]
        ]
        self.history += [self.effort] * (len(self.history) == 20)
