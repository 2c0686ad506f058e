"""Made-up logs with a provider's counts."""

import json
from datetime import UTC, datetime

SONNET = "claude-sonnet-4-6"
START_S = 1_780_000_000


def claude_log(calls, name="a", cwd="/srv/shop"):
    """The prompt starts at 10,000 tokens, and each call reads all of the one before it. A call's
    entry may set `grow`, `read`, `output`, `pause_s`, `model`, `long`, `effort` and `reason`."""
    lines, now_s, prompt = [], START_S, 0

    def add(kind, message, **more):
        stamp = datetime.fromtimestamp(now_s, UTC).isoformat()
        ids = {"uuid": f"{name}{len(lines)}", "parentUuid": lines[-1]["uuid"] if lines else None}
        lines.append(
            ids | {"type": kind, "timestamp": stamp, "cwd": cwd, "message": message} | more
        )

    for n, call in enumerate(calls):
        now_s += call.get("pause_s", 5)
        result = {"type": "tool_result", "tool_use_id": f"t{n - 1}", "content": f"word {n} " * 500}
        add("user", {"role": "user", "content": [result] if n else "Fix it."})
        read, prompt = call.get("read", prompt), prompt + call.get("grow", 1000) if n else 10_000
        written = prompt - read
        usage = {
            "input_tokens": 0,
            "cache_read_input_tokens": read,
            "cache_creation_input_tokens": written,
        }
        usage["cache_creation"] = {"ephemeral_1h_input_tokens": written * call.get("long", 0)}
        usage["output_tokens"] = call.get("output", 40)
        use = {"type": "tool_use", "id": f"t{n}", "name": "Bash", "input": {"command": f"cat {n}"}}
        reply = {"id": f"msg_{name}_{n:020}", "role": "assistant", "content": [use], "usage": usage}
        reply |= {
            "model": call.get("model", SONNET),
            "diagnostics": {"cache_miss_reason": {"type": call.get("reason")}},
        }
        add("assistant", reply, effort=call.get("effort", "high"))
    return lines


def saved(folder, lines, name="log.jsonl"):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    return folder / name
