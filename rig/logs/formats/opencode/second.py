"""OpenCode 2's messages, put in the form of OpenCode 1's, which have `info` and `parts`."""

from base64 import b64decode

from rig.logs.formats.opencode.session import ABORTED, INLINED_FILES
from rig.wire.parts import Json


def as_before(message: Json) -> Json:
    kind, model = message["type"], message.get("model") or {}
    info = {key: message.get(key) for key in ("id", "seq", "time", "tokens")}
    info |= {"role": kind if kind in ("assistant", "system") else "user"}
    info |= {"modelID": model.get("id"), "variant": model.get("variant")}
    if kind == "assistant":
        parts = [_tool(part) if part["type"] == "tool" else part for part in message["content"]]
        info["error"] = message.get("error") and {"name": ABORTED}  # what it had said stays
        return {"info": info, "parts": [{"type": "step-start"}, *parts]}
    texts = [*(skill.get("text") for skill in message.get("skills") or ()), message.get("text")]
    if kind == "compaction":
        info["compacts"], info["error"] = True, message["status"] != "completed" and {"name": ""}
        recent = message.get("recent") or (message.get("metadata") or {}).get("recent")
        texts = [message.get("summary"), recent]
    elif kind == "shell" and not (message.get("metadata") or {}).get("background"):
        texts = [message["command"], (message.get("output") or {}).get("output")]
    parts = [{"type": "text", "text": text} for text in texts if text]
    return {"info": info, "parts": [*parts, *map(_file, message.get("files") or ())]}


def _file(file: Json) -> Json:
    if file.get("mime") not in INLINED_FILES:
        return {"type": "file"}
    return {"type": "text", "text": b64decode(file.get("data") or "").decode(errors="replace")}


def _tool(part: Json) -> Json:
    state, time = part["state"], part.get("time") or {}
    content = state.get("content") or ()
    state = state | {
        "output": "\n".join(each["text"] for each in content if each["type"] == "text"),
        "attachments": [each for each in content if each["type"] != "text"],
        "time": {"start": time.get("ran"), "end": time.get("completed", 0)},
    }
    if "error" in state:
        state["error"] = state["error"]["message"]
    return {"type": "tool", "tool": part["name"], "callID": part["id"], "state": state}
