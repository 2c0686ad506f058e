"""The Gemini API's form of a conversation: contents, each with a role and parts."""

import json
import re
from collections import Counter
from typing import Any

from rig.core.messages import Message
from rig.logs.builder import Builder, add_user_text
from rig.logs.trace import Trace
from rig.wire.parts import Json, assistant_message, tool_call

THOUGHTS = "summaries of thoughts, which are not sent again, left out"
EXIT_CODE = re.compile(r"^Exit Code: (-?\d+)$", re.MULTILINE)
CLIENTS_OWN_REPLY = re.compile(r"Got it\. Thanks for the (additional )?context!")


def is_contents(items: Any) -> bool:
    """OpenTelemetry's messages have a role and parts too, but their parts have a type."""
    return (
        isinstance(items, list)
        and bool(items)
        and all(isinstance(item, dict) and item.keys() >= {"role", "parts"} for item in items)
        and not any("type" in part for item in items for part in parts_of(item["parts"]))
    )


def parts_of(content: Any) -> list[Json]:
    parts = content if isinstance(content, list) else [content]
    return [{"text": part} if isinstance(part, str) else part for part in parts if part]


def reply_of(parts: list[Json], gaps: Counter[str]) -> Message:
    calls = [part["functionCall"] for part in parts if "functionCall" in part]
    gaps[THOUGHTS] += sum(bool(part.get("thought")) for part in parts)
    return assistant_message(
        "".join(_texts([part for part in parts if not part.get("thought")], gaps)),
        calls=(tool_call(_id_of(call), call["name"], call.get("args")) for call in calls),
    )


def add_user_parts(log: Builder, parts: list[Json]) -> None:
    """Tools' results come in a user's content."""
    for result in (part["functionResponse"] for part in parts if "functionResponse" in part):
        response = result.get("response") or {}
        text = next(iter(response.values())) if len(response) == 1 else response
        text = text if isinstance(text, str) else json.dumps(text, ensure_ascii=False)
        codes = EXIT_CODE.findall(text) if result["name"] == "run_shell_command" else []
        status = int(codes[-1]) if codes else int("error" in response)
        log.result(result.get("id"), text, status)
        _texts(parts_of(result.get("parts")), log.gaps)  # counts its images
    texts = _texts(parts, log.gaps)
    if texts or not log.trace.messages:  # a task may be only an image
        add_user_text(log, "\n".join(texts))


def read_checkpoint(contents: list[Json]) -> Trace:
    log = Builder()
    log.gaps["checkpoints, which have no usage or times and may repeat a session's calls"] += 1
    turns: list[tuple[str, list[Json]]] = []
    for content in contents:
        if not turns or turns[-1][0] != content["role"]:  # a streamed reply may be in pieces
            turns.append((content["role"], []))
        turns[-1][1].extend(parts_of(content["parts"]))
    for role, parts in turns:
        if role == "model":
            reply = reply_of(parts, log.gaps)
            log.reply(reply, is_call=not CLIENTS_OWN_REPLY.fullmatch(reply["content"]))
        elif role == "user":
            add_user_parts(log, parts)
        else:
            raise ValueError(f"the role {role!r} is unknown")
    return log.finish()


def _id_of(call: Json) -> str:
    return str(call.get("id") or call["name"])


def _texts(parts: list[Json], gaps: Counter[str]) -> list[str]:
    for part in parts:
        kinds = sorted(part.keys() - {"thoughtSignature"})
        if kinds and not part.keys() & {"text", "functionCall", "functionResponse"}:
            gaps[f"parts of type '{kinds[0]}', left out"] += 1
    return [part["text"] for part in parts if part.get("text")]
