"""Anthropic's Messages. A user's message may hold several tool results, and each is a piece."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from rig.core.messages import Message, Usage
from rig.wire.base import Piece, Wire
from rig.wire.parts import (
    DELETED,
    Gaps,
    Json,
    assistant_message,
    count,
    text_of,
    tool_call,
    tool_definition,
    with_text,
)

THOUGHTS = ("thinking", "redacted_thinking")
DELTAS = ("text", "thinking", "signature", "partial_json")


def blocks_of(content: Any) -> list[Json]:
    return content if isinstance(content, list) else [{"type": "text", "text": content or ""}]


def read_reply(blocks: list[Json], gaps: Gaps) -> Message:
    return assistant_message(
        text_of(_spoken(blocks), gaps),
        "\n".join(block["thinking"] for block in blocks if block["type"] == "thinking"),
        (_call(block) for block in blocks if block["type"] == "tool_use"),
    )


def _spoken(blocks: list[Json]) -> list[Json]:
    return [block for block in blocks if block["type"] not in (*THOUGHTS, "tool_use")]


def _call(block: Json) -> Json:
    return tool_call(block["id"], block["name"], block["input"])


def _tool_use(call: Json) -> Json:
    name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
    return {"type": "tool_use", "id": call["id"], "name": name, "input": arguments}


class Anthropic(Wire):
    """A piece's `raw` is a list of blocks. The system prompt's piece has no holder."""

    def pieces(self, body: Json, gaps: Gaps) -> list[Piece]:
        found = [piece for raw in body["messages"] for piece in self._of_message(raw, gaps)]
        if system := body.get("system"):
            message = {"role": "system", "content": text_of(system, gaps)}
            found.insert(0, Piece(message, blocks_of(system)))
        return found

    def _of_message(self, raw: Json, gaps: Gaps) -> Iterator[Piece]:
        role, blocks = raw["role"], blocks_of(raw["content"])
        if role == "assistant":
            yield Piece(read_reply(blocks, gaps), blocks, holder=raw)
            return
        if role not in ("user", "system"):
            raise ValueError(f"the role {role!r} is unknown")
        for block in (block for block in blocks if block["type"] == "tool_result"):
            text = text_of(block.get("content"), gaps)
            message = {"role": "tool", "content": text, "tool_call_id": block["tool_use_id"]}
            yield Piece(message, [block], bool(block.get("is_error")), raw)
        if said := [block for block in blocks if block["type"] != "tool_result"]:
            yield Piece({"role": role, "content": text_of(said, gaps)}, said, holder=raw)

    def edited(self, piece: Piece, message: Message) -> Piece:
        blocks, text = piece.raw, message["content"]
        if message["role"] == "tool":
            changed = [blocks[0] | {"content": with_text(blocks[0].get("content"), text)}]
        elif message["role"] == "assistant":
            changed = self._edited_reply(blocks, piece.message, message)
        else:
            changed = with_text(blocks, text)
        return replace(piece, message=message, raw=changed)

    def _edited_reply(self, blocks: list[Json], before: Message, after: Message) -> list[Json]:
        """Thinking is signed, so it stays whole unless the policy has removed all of it."""
        kept = after.get("reasoning") or not before.get("reasoning")
        thoughts = [block for block in blocks if block["type"] in THOUGHTS and kept]
        spoken = _spoken(blocks)
        # The call and the result of a tool that the provider ran cannot be cut or parted.
        if after["content"] != before["content"] and all(b["type"] == "text" for b in spoken):
            spoken = with_text(spoken, after["content"]) if after["content"].strip() else []
        uses = [block for block in blocks if block["type"] == "tool_use"]
        calls = [
            ([use for use in uses if _call(use) == call] or [_tool_use(call)])[0]
            for call in after.get("tool_calls") or ()
        ]
        return thoughts + (spoken + calls or blocks_of(DELETED))

    def written(self, message: Message) -> Piece:
        role, text = message["role"], message["content"]
        blocks = blocks_of(text)
        if role == "tool":
            blocks = [
                {"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": text}
            ]
        elif calls := message.get("tool_calls"):
            blocks = blocks * bool(text) + list(map(_tool_use, calls))
        holder = {"role": "assistant" if role == "assistant" else "user"}
        return Piece(message, blocks, holder=None if role == "system" else holder)

    def joined(self, body: Json, pieces: list[Piece]) -> Json:
        system = [block for piece in pieces if piece.holder is None for block in piece.raw]
        groups: list[tuple[Json, list[Json]]] = []
        for piece in pieces:
            if piece.holder is None:
                continue
            holder, blocks = groups[-1] if groups else ({}, [])
            more_results = piece.message["role"] == "tool" and holder.get("role") == "user"
            if piece.holder is holder or more_results:
                blocks += piece.raw
            else:
                groups.append((piece.holder, list(piece.raw)))
        messages = [
            raw if blocks == blocks_of(raw.get("content")) else raw | {"content": blocks}
            for raw, blocks in groups
        ]
        body = body | {"messages": messages}
        if system != (blocks_of(body["system"]) if body.get("system") else []):
            body["system"] = system
        return body

    def read_tool(self, tool: Json) -> Json:
        return tool if "function" in tool else tool_definition(tool, tool.get("input_schema"))

    def write_tool(self, tool: Json) -> Json:
        function = dict(tool["function"])
        return {"input_schema": function.pop("parameters", None) or {"type": "object"}} | function

    def reply(self, response: Json, gaps: Gaps) -> Message | None:
        return read_reply(blocks_of(response["content"]), gaps) if "content" in response else None

    def usage(self, response: Json) -> Usage | None:
        usage = response.get("usage") or {}
        if (fresh := count(usage, "input_tokens")) is None:
            return None
        read, written = (count(usage, f"cache_{way}_input_tokens") for way in ("read", "creation"))
        prompt = fresh + (written or 0) + (read or 0)
        return Usage(prompt, read, count(usage, "output_tokens"), written)

    def assembled(self, events: Iterable[Json]) -> Json:
        response: Json = {"usage": {}}
        blocks: dict[int, Json] = {}
        for event in events:
            usage = (event.get("message") or event).get("usage") or {}
            response["usage"] |= {key: value for key, value in usage.items() if value is not None}
            if event.get("type") == "content_block_start":
                blocks[event["index"]] = event["content_block"]
            elif event.get("type") == "content_block_delta":
                block, delta = blocks[event["index"]], event["delta"]
                block |= {
                    key: (block.get(key) or "") + delta[key] for key in DELTAS if key in delta
                }
            elif event.get("type") == "error":
                response["error"] = event["error"]
        for block in blocks.values():
            if text := block.pop("partial_json", None):
                block["input"] = _parsed(text)
        return response | {"content": [*blocks.values()]}

    def question(self, body: Json, max_tokens: int) -> Json:
        # Another setting for thinking or for tool_choice would miss the cached messages.
        budget = (body.get("thinking") or {}).get("budget_tokens") or 0
        return body | {"stream": False, "max_tokens": max_tokens + budget}


def _parsed(arguments: str) -> Any:
    try:
        return json.loads(arguments)
    except ValueError:  # the reply reached its limit in the middle of them
        return arguments
