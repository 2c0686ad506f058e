"""What all forms are made of: a content's parts, tool calls, tool definitions and counts."""

import json
from collections import Counter
from collections.abc import Iterable
from typing import Any

from rig.core.messages import Message

Json = dict[str, Any]
Gaps = Counter[str] | None
"""Counts what is left out of a log. Without it, a part that is no text gets a placeholder."""
# Claude Code begins its system prompt with this and a new hash each time. Servers leave it out.
BILLING = "x-anthropic-billing-header"
DELETED = "(deleted)"  # for a message that a policy has emptied, which a provider would refuse
MARKS = ("cache_control", "prompt_cache_breakpoint")  # how each provider names a breakpoint


def text_of(content: Any, gaps: Gaps) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    texts = []
    for part in content if isinstance(content, list) else [content]:
        if (text := _text(part)) is not None:
            texts += [text] * (not text.startswith(BILLING))
        elif gaps is None:
            texts.append(_placeholder(part))
        else:
            gaps[f"parts of type '{part.get('type')}', left out"] += 1
    return "\n".join(texts)


def with_text(content: Any, text: str, kind: str = "text") -> Any:
    """A content after a policy's edit. An image stays wherever its placeholder has stayed."""
    if not isinstance(content, list):
        return text
    if content and isinstance(content[0], dict) and "stdout" in content[0]:
        return [content[0] | {"stdout": text, "stderr": ""}]
    parts: list[Json] = [part for part in content if (_text(part) or "").startswith(BILLING)]
    rest = [part for part in content if part not in parts]
    while rest[1:] and (same := _text(rest[0])) and text.startswith(f"{same}\n"):
        parts.append(rest.pop(0))  # the edit lies behind it, so a breakpoint on it still hits
        text = text[len(same) + 1 :]
    for part in (part for part in rest if _text(part) is None):
        before, found, after = text.partition(_placeholder(part))
        if found:
            parts += [{"type": kind, "text": before.removesuffix("\n")}, part]
            text = after.removeprefix("\n")
    parts.append({"type": kind, "text": text})
    parts = [part for part in parts if not is_blank(part)] or [{"type": kind, "text": DELETED}]
    return with_marks(parts, marks_of([part for part in rest if part not in parts]))


def is_blank(part: Any) -> bool:
    """A provider refuses a part whose text is nothing but white space."""
    return (text := _text(part)) is not None and not text.strip()


def marks_of(content: Any) -> Json:
    """The last breakpoint on a content's parts."""
    parts = content if isinstance(content, list) else []
    marks = ({k: p[k] for k in MARKS if p.get(k)} for p in reversed(parts) if isinstance(p, dict))
    return next(filter(None, marks), {})


def with_marks(content: Any, marks: Json, kind: str = "text") -> Any:
    """A content that ends in this breakpoint, unless it ends in one already."""
    if not marks or not content:
        return content
    *parts, last = content if isinstance(content, list) else [content]
    last = last if isinstance(last, dict) else {"type": kind, "text": last}
    return content if "stdout" in last or is_blank(last) else [*parts, marks | last]


def _text(part: Any) -> str | None:
    if isinstance(part, dict) and "stdout" in part:  # from the shell tool of Responses
        return f"{part['stdout']}{part.get('stderr') or ''}"
    text = part if isinstance(part, str) else part.get("text")
    return text if isinstance(text, str) else None


def _placeholder(part: Json) -> str:
    return f"[{part.get('type')}]"


def tool_call(call_id: Any, name: str, arguments: Any) -> Json:
    text = arguments if isinstance(arguments, str) else json.dumps(arguments or {})
    return {"id": str(call_id), "type": "function", "function": {"name": name, "arguments": text}}


def tool_definition(tool: Json, parameters: Any) -> Json:
    """A provider's own tool, such as a search, has only a type."""
    function = {"name": tool.get("name") or tool["type"], "description": tool.get("description")}
    function = {key: value or "" for key, value in function.items()}
    return {"type": "function", "function": function | {"parameters": parameters or {}}}


def assistant_message(text: str = "", reasoning: str = "", calls: Iterable[Json] = ()) -> Message:
    optional = {"reasoning": reasoning, "tool_calls": list(calls)}
    return {"role": "assistant", "content": text} | {k: v for k, v in optional.items() if v}


def count(figures: Json, name: str) -> int | None:
    if (value := figures.get(name)) is None:
        return None
    if not isinstance(value, int | float) or not 0 <= value < 2**53:
        raise ValueError(f"{name} must be a number of tokens, not {value!r:.40}")
    return int(value)
