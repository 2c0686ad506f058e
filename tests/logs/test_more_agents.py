"""Reading Pi, Qwen Code, Copilot CLI, OpenCode 2, Jaeger and Cline, with each paid call once."""

import json
import sqlite3
from base64 import b64encode
from contextlib import closing

import pytest
from helpers import SHARED
from log_files import read, write

from rig.core.messages import Usage

START_S = 1_800_000_000


@pytest.fixture
def load(tmp_path):
    return lambda *values: read(write(tmp_path / "log.jsonl", *values))


def at(second):
    return f"2027-01-15T08:00:{second:02}Z"


def ms(second):
    return (START_S + second) * 1000


def turns(found):
    return [turn for trace in found.traces for _, turn in trace.calls()]


def prompts(found):
    calls = (call for trace in found.traces for call in trace.calls())
    return [[m["content"] for m in each.messages[: turn.history]] for each, turn in calls]


def asides(found):
    return sorted((a.usage.prompt_tokens, a.model) for t in found.traces for a in t.asides)


def paid(found):
    return sorted(each.usage.prompt_tokens for t in found.traces for each in t.all_as_asides())


def statuses(trace):
    return [action.exit_status for action in trace.actions.values()]


def chained(name, parent, lines):
    """Each line follows the one before it, unless it names another parent."""
    return [
        {name: f"e{i}", parent: f"e{i - 1}" if i else None, "timestamp": at(i)} | line
        for i, line in enumerate(lines)
    ]


@pytest.mark.parametrize(
    ("file", "calls", "tokens"),
    [
        ("pi-session/log.jsonl", 3, 9909),
        ("qwen-chat/log.jsonl", 3, 27600),
        ("copilot-events/log.jsonl", 3, 0),
        ("cline-metrics/api_conversation_history.json", 14, 85750),
    ],
)
def test_the_shared_cases(file, calls, tokens):
    if not (path := SHARED / "cases/bills" / file).exists():
        pytest.skip(f"{path} is not there")
    found = read(path)
    assert (len(turns(found)), sum(paid(found))) == (calls, tokens)


# Pi

PI = {"type": "session", "version": 3, "id": "one", "cwd": "/app"}
LS = {"type": "toolCall", "id": "c", "name": "bash", "arguments": {"command": "ls"}}


def pi_says(role, content="", **more):
    return {"type": "message", "message": {"role": role, "content": content} | more}


def pi_reply(text, fresh, *parts, **more):
    parts = [{"type": "text", "text": text}, *parts]
    return pi_says("assistant", parts, **{"model": "m", "usage": {"input": fresh}} | more)


def pi(*entries):
    return [PI, *chained("id", "parentId", entries)]


def test_a_pi_session(load):
    usage = {"input": 5, "cacheRead": 60, "cacheWrite": 35, "cacheWrite1h": 30, "output": 9}
    found = load(
        *pi(
            {"type": "thinking_level_change", "thinkingLevel": "high"},
            pi_says("system", sections={"a": "Rules"}, toolsAdded=[{"name": "bash"}]),
            pi_says("user", "Task"),
            pi_reply("A", 0, {"type": "thinking", "thinking": "Hm"}, LS, usage=usage),
            pi_says("toolResult", "a", toolCallId="c", isError=True, usage={"input": 7}),
            pi_says("bashExecution", command="pwd", output="/app"),
            pi_says("bashExecution", command="env", output="Hidden", excludeFromContext=True),
            {"type": "custom_message", "content": "Note"},
            {"type": "usage", "kind": "cache_warm", "model": "m", "usage": {"cacheRead": 95}},
            pi_reply("Half", 110, stopReason="aborted"),
            pi_reply("B", 120, model="n", thinkingLevel="low"),
        )
    )
    [trace], (first, last) = found.traces, turns(found)
    assert prompts(found)[1] == ["Rules", "Task", "A", "a", "pwd\n/app", "Note"]
    assert (first.usage, first.reply["reasoning"]) == (Usage(100, 60, 9), "Hm")
    assert (first.usage.written_tokens, first.usage.long_written_tokens) == (35, 30)
    assert [(t.model, t.options.effort) for t in (first, last)] == [("m", "high"), ("n", "low")]
    assert (trace.project, len(trace.tools), statuses(trace)) == ("/app", 1, [1])
    assert first.at_s == START_S + 2
    assert asides(found) == [(7, None), (95, "m"), (110, "m")]


BRANCHED = pi(
    pi_says("user", "Task"),
    pi_reply("A", 10),
    pi_says("user", "Oops"),
    pi_reply("Wrong", 20),
    {"type": "branch_summary", "parentId": "e1", "summary": "Tried", "usage": {"input": 30}},
    pi_reply("B", 40),
    {"type": "compaction", "summary": "S", "firstKeptEntryId": "e5", "usage": {"input": 50}},
    pi_says("user", "More"),
    pi_reply("C", 60),
    {"type": "context_edit", "targetId": "e5", "replacement": None},
    {"type": "context_edit", "targetId": "e7", "replacement": {"content": "Less"}},
    pi_says("user", "Last"),
    pi_reply("D", 70),
)


def test_pi_branches_compacts_and_edits(load):
    found = load(*BRANCHED)
    assert prompts(found)[1:] == [
        ["Task", "A", "Tried"],
        ["S", "B", "More"],
        ["S", "Less", "C", "Last"],
    ]
    assert [trace.after_summary for trace in found.traces] == [False, True, True]
    assert asides(found) == [(20, "m"), (30, "m"), (50, "m")]


def test_a_fork_of_pi_counts_only_its_own_calls(tmp_path):
    write(tmp_path / "parent.jsonl", *BRANCHED)
    write(tmp_path / "fork.jsonl", *BRANCHED[:5], pi_says("user", "On"), pi_reply("E", 80))
    assert paid(read(tmp_path)) == [10, 20, 30, 40, 50, 60, 70, 80]


def test_pis_first_version_has_no_ids(load):
    compaction = {"type": "compaction", "summary": "S", "firstKeptEntryIndex": 2}
    found = load(PI, pi_says("user", "Task"), pi_reply("A", 10), compaction, pi_reply("B", 20))
    assert prompts(found) == [["Task"], ["S", "A"]]


def test_a_lost_line_of_pi_costs_only_itself(load):
    assert paid(load(*BRANCHED[:8], *BRANCHED[9:])) == [10, 20, 30, 40, 50, 60, 70]


# Qwen Code

CALL = {"functionCall": {"id": "c", "name": "run_shell_command", "args": {"command": "ls"}}}
RESULT = {"functionResponse": {"id": "c", "name": "run_shell_command", "response": {"output": "a"}}}


def qwen_says(kind, *parts, **more):
    parts = [{"text": part} if isinstance(part, str) else part for part in parts]
    role = "model" if kind == "assistant" else "user"
    return {"type": kind, "cwd": "/app", "message": {"role": role, "parts": parts}} | more


def qwen_reply(prompt, *parts, beside=0):
    counts = {"prompt": prompt, "candidates": 9, "thoughts": 4, "total": prompt + 9 + beside}
    usage = {f"{name}TokenCount": number for name, number in counts.items()}
    return qwen_says("assistant", *parts, model="m", usageMetadata=usage)


def qwen_notes(subtype, **payload):
    return {"type": "system", "subtype": subtype, "cwd": "/app", "systemPayload": payload}


def reported(prompt, prompt_id="one########0"):
    event = {"model": "m", "input_token_count": prompt, "output_token_count": 9}
    return qwen_notes("ui_telemetry", uiEvent=event | {"prompt_id": prompt_id})


def test_a_qwen_chat_is_rewound_and_compressed(load):
    summary = [qwen_says("user", "S")["message"], qwen_says("assistant", "Yes")["message"]]
    records = [
        qwen_says("user", "Task"),
        reported(10),
        qwen_reply(10, {"text": "Hm", "thought": True}, "A", CALL),
        qwen_says("tool_result", RESULT),
        reported(20),
        qwen_reply(20, "Wrong"),
        qwen_notes("rewind") | {"parentUuid": "e3"},
        qwen_reply(30, "B", beside=4),
        reported(40, "compress-1"),
        qwen_notes("chat_compression", compressedHistory=summary),
        qwen_says("user", "More"),
        qwen_reply(50),
        qwen_reply(60, "C"),
    ]
    found = load(*chained("uuid", "parentUuid", records))
    assert prompts(found) == [["Task"], ["Task", "A", "a"], ["S", "Yes", "More"]]
    assert [turn.usage.output_tokens for turn in turns(found)] == [9, 13, 9]
    assert [(t.project, t.after_summary) for t in found.traces] == [("/app", False), ("/app", True)]
    assert turns(found)[0].reply["reasoning"] == "Hm"
    assert asides(found) == [(20, "m"), (40, "m"), (50, "m")]


def test_qwens_sub_agents_and_forks_count_once(tmp_path):
    chat = [qwen_says("user", "Task"), qwen_reply(10, "A"), reported(20, "one#look#0")]
    fork = [*chat, qwen_says("user", "More"), qwen_reply(40, "B")]
    own = [qwen_says("user", "Look"), qwen_reply(20), qwen_says("assistant", CALL)]
    own += [qwen_says("tool_result", RESULT), qwen_reply(30, "Here")]
    own = [record | {"agentId": "look"} for record in own]
    for name, records in {"chats/one": chat, "chats/two": fork, "subagents/one/a": own}.items():
        write(tmp_path / f"projects/app/{name}.jsonl", *chained("uuid", "parentUuid", records))
    for name in ("meta.json", "chats/one.runtime.json"):
        write(tmp_path / "projects/app" / name, {"version": 1})
    found = read(tmp_path)
    assert paid(found) == [10, 20, 30, 40]
    assert ["Look", "", "a"] in prompts(found)


# Copilot CLI


def event(kind, **data):
    return {"type": kind, "data": data}


def copilot(*events):
    start = event("session.start", selectedModel="m", context={"cwd": "/app"})
    task = event("user.message", content="Typed", transformedContent="Task")
    return chained(
        "id", "parentId", [start, event("system.message", content="Rules"), task, *events]
    )


def asks(text, call_id, arguments=None, **more):
    request = {"toolCallId": call_id, "name": "bash", "arguments": arguments}
    return event("assistant.message", content=text, toolRequests=[request], **more)


def ran(call_id, text, **more):
    result = {"success": True, "result": {"content": text}} | more
    return event("tool.execution_complete", toolCallId=call_id, **result)


def test_a_copilot_session_and_its_earlier_copy(tmp_path):
    events = copilot(
        event("assistant.message", content="A", apiCallId="1"),
        asks("A2", "c", apiCallId="1"),
        ran("c", "<exited with exit code 2>"),
        ran("own", "Hidden", isUserRequested=True),
        event("session.model_change", newModel="n", reasoningEffort="high"),
        asks("B", "d"),
        ran("d", "", success=False, error={"message": "Refused"}),
        event("system.message", content="Rules"),
        event("user.message", content="More"),
        event("assistant.message", content="C", model="o"),
    )
    write(tmp_path / "session-state/one/rewind-snapshots/index.json", {"version": 1})
    found = read(write(tmp_path / "session-state/one/events.jsonl", *events).parent)
    assert prompts(found)[2][1:] == [
        "Task",
        "A\nA2",
        "<exited with exit code 2>",
        "B",
        "Refused",
        "More",
    ]
    about = [(t.model, t.options.effort, t.usage) for t in turns(found)]
    assert about == [("m", None, None), ("n", "high", None), ("o", "high", None)]
    assert (found.traces[0].project, statuses(found.traces[0])) == ("/app", [2, 1])
    write(tmp_path / "copy.jsonl", *events[:6])
    assert len(turns(read(tmp_path))) == 3


@pytest.mark.parametrize("newer", [False, True])
def test_copilots_sub_agents_are_conversations_of_their_own(load, newer):
    own = [asks("X", "d"), ran("d", "x"), event("assistant.message", content="Here")]
    started = event("subagent.started", toolCallId="c", model="small")
    if newer:
        own = [
            each | {"agentId": "a"}
            for each in (started, event("user.message", content="Look"), *own)
        ]
    else:
        own = [started, *(event(e["type"], **e["data"], parentToolCallId="c") for e in own)]
    done = event("assistant.message", content="B")
    found = load(*copilot(asks("A", "c", {"prompt": "Look"}), *own, ran("c", "Found"), done))
    assert prompts(found)[1:] == [["Look"], ["Look", "X", "x"], ["Rules", "Task", "A", "Found"]]
    assert [turn.model for turn in turns(found)] == ["m", "small", "small", "m"]


@pytest.mark.parametrize("used", [{"input": 90}, {"inputTokens": 90}])
def test_copilot_keeps_what_came_while_it_wrote_a_summary(load, used):
    summary = {"success": True, "summaryContent": "S", "compactionTokensUsed": used}
    found = load(
        *copilot(
            *(asks("A", "c"), ran("c", "a"), asks("B", "d")),
            event("session.compaction_start"),
            ran("d", "b"),
            event("session.compaction_complete", **summary),
            event("assistant.message", content="C"),
        )
    )
    assert prompts(found)[2:] == [["Rules", "S", "B", "b"]]
    assert (found.traces[1].after_summary, found.traces[1].project) == (True, "/app")
    assert asides(found) == [(90, "m")]


# OpenCode


def tokens(prompt):
    return {"input": prompt - 5, "output": 9, "reasoning": 4, "cache": {"read": 3, "write": 2}}


def v2_reply(second, text, prompt, *parts, **more):
    model = {"id": "m", "variant": "high"}
    content = [{"type": "text", "text": text}] * bool(text) + list(parts)
    return (
        "assistant",
        second,
        {"model": model, "content": content, "tokens": tokens(prompt)} | more,
    )


def v2_user(second, text, **more):
    return "user", second, {"text": text} | more


def insert(database, table, **row):
    database.execute(f"CREATE TABLE IF NOT EXISTS {table} ({', '.join(row)})")
    values = [json.dumps(value) if isinstance(value, dict) else value for value in row.values()]
    database.execute(f"INSERT INTO {table} VALUES ({', '.join('?' * len(row))})", values)


def save(folder, name, *messages, release=2, parent=None, start=0, revert=None):
    with closing(sqlite3.connect(folder / "opencode.db")) as database, database:
        about = {"parent_id": parent, "version": "1.19.0", "directory": "/app", "revert": revert}
        table = "session_v2" if release == 2 else "session"
        insert(database, table, id=name, time_created=ms(start), **about)
        for seq, (kind, second, data) in enumerate(messages):
            row = {"id": f"{name}{seq}", "session_id": name, "time_created": ms(second)}
            data = data | {"time": {"created": ms(second)}}
            if release == 2:
                insert(database, "session_message", **row, type=kind, seq=seq, data=data)
                continue
            insert(database, "message", **row, data=data | {"role": kind, "modelID": "old"})
            for part in data.get("content", [{"type": "text", "text": data.get("text")}]):
                insert(database, "part", **row, message_id=row["id"], data=part)
    return folder / "opencode.db"


def test_a_session_of_opencode_2(tmp_path):
    state = {"status": "completed", "content": [{"type": "text", "text": "a"}], "input": {}}
    tool = {"type": "tool", "id": "c", "name": "shell", "state": state | {"metadata": {"exit": 2}}}
    failed = tool | {"id": "d", "state": {"status": "error", "error": {"message": "No"}}}
    file = {"mime": "text/plain", "data": b64encode(b"Notes").decode()}
    messages = [
        v2_user(1, "Task", files=[file]),
        v2_reply(2, "A", 10, tool, failed),
        v2_reply(6, "", 20, error={"message": "Cut off"}),
        ("system", 7, {"text": "Update"}),
        v2_user(3, "Queued"),
        v2_reply(8, "B", 30),
        ("idle", 9, {}),
        ("compaction", 10, {"status": "failed", "tokens": tokens(40)}),
        ("compaction", 11, {"status": "completed", "summary": "S", "tokens": tokens(50)}),
        ("shell", 12, {"command": "pwd", "output": {"output": "/app"}}),
        v2_reply(13, "C", 60),
        v2_user(14, "Oops"),
        v2_reply(15, "Undone", 70),
    ]
    save(tmp_path, "one", *messages, revert={"messageID": "one11"})
    save(tmp_path, "sub", v2_user(1, "Look"), v2_reply(2, "Here", 80), parent="one", start=1)
    fork = [*messages[:3], v2_user(21, "On"), v2_reply(22, "D", 90)]
    found = read(save(tmp_path, "fork", *fork, start=20))
    assert prompts(found)[2:4] == [
        ["Task\nNotes", "A", "a", "No", "Update", "Queued"],
        ["S", "pwd\n/app"],
    ]
    first, trace = turns(found)[0], found.traces[0]
    assert (first.usage, first.model, first.options.effort) == (Usage(10, 3, 13), "m", "high")
    assert (trace.project, statuses(trace), len(trace.others)) == ("/app", [2, 1], 1)
    assert asides(found) == [(20, "m"), (40, "m"), (50, "m"), (70, "m")]
    assert paid(found) == list(range(10, 100, 10))


@pytest.mark.parametrize(("old", "new", "model"), [(2, 2, "old"), (4, 2, "old"), (2, 4, "m")])
def test_a_migrated_session_is_read_from_the_copy_that_is_further_on(tmp_path, old, new, model):
    messages = [v2_user(1, "Task"), v2_reply(2, "A", 10), v2_user(3, "On"), v2_reply(4, "B", 20)]
    save(tmp_path, "one", *messages[:old], release=1)
    found = read(save(tmp_path, "one", *messages[:new], ("idle", 9, {})))
    assert [turn.model for turn in turns(found)] == [model] * (max(old, new) // 2)


def test_opencode_1_sets_aside_its_summaries_and_what_was_undone(tmp_path):
    messages = [v2_user(1, "Task"), v2_reply(2, "A", 10), v2_reply(3, "S", 20, summary=True)]
    messages += [v2_user(4, "On"), v2_reply(5, "B", 30), v2_reply(6, "Undone", 40)]
    found = read(save(tmp_path, "one", *messages, release=1, revert={"messageID": "one5"}))
    assert (asides(found), found.traces[1].project) == ([(20, "old"), (40, "old")], "/app")


# Gemini CLI and OpenHands


def test_gemini_sets_aside_what_was_rewound(load):
    def reply(name, prompt):
        return {
            "id": name,
            "type": "gemini",
            "content": name,
            "model": "m",
            "tokens": {"input": prompt},
        }

    task = {"id": "u", "type": "user", "content": "Task"}
    header = {"sessionId": "one", "projectHash": "p"}
    found = load(header, task, reply("Wrong", 10), {"$rewindTo": "Wrong"}, reply("A", 20))
    assert (asides(found), paid(found)) == ([(10, "m")], [10, 20])


def counted(**prompts):
    usages = [{"response_id": k, "prompt_tokens": n, "model": k} for k, n in prompts.items()]
    return {"instance_id": "one", "metrics": {"token_usages": usages}}


def test_openhands_sets_aside_the_counts_of_calls_that_no_history_has(load):
    def says(role, text):
        message = {"llm_message": {"role": role, "content": [text]}, "llm_response_id": text}
        return {"kind": "MessageEvent", "source": "agent"} | message

    events = [
        says("user", "Task"),
        says("assistant", "A"),
        says("assistant", "B") | {"parent_id": "e0"},
    ]
    found = load(
        counted(A=10, B=10, condenser=30) | {"history": chained("id", "parent_id", events)}
    )
    assert paid(found) == [10, 10, 30]
    assert (30, "condenser") in asides(found)


def test_older_openhands_sets_aside_the_calls_of_a_delegate(load):
    def acts(kind, prompt, call_id="c"):
        calls = [{"id": name, "function": {"name": kind}} for name in "cd"]
        response = {"id": prompt, "model": "m", "choices": [{"message": {"tool_calls": calls}}]}
        response["usage"] = {"prompt_tokens": prompt}
        about = {"tool_call_id": call_id, "model_response": response}
        return {"source": "agent", "action": kind, "tool_call_metadata": about}

    task = {"source": "user", "action": "message", "args": {"content": "Task"}}
    events = [task, acts("delegate", 10), acts("run", 20), acts("run", 20, "d")]
    events = [each | {"id": number} for number, each in enumerate(events)]
    assert paid(load(counted(a=10, b=20, c=30) | {"history": events})) == [10, 20, 30]
    assert asides(load(events)) == [(20, "m")]


# Jaeger


def tags(values):
    return [{"key": key, "type": "string", "value": value} for key, value in values.items()]


def jaeger_span(name, values, parent=None, **more):
    return {
        "traceID": "t",
        "spanID": name,
        "references": [{"refType": "CHILD_OF", "spanID": parent}] * bool(parent),
        "startTime": ms(1) * 1000,
        "duration": 2_500_000,
        "tags": tags({"gen_ai.operation.name": "chat"} | values),
    } | more


@pytest.mark.parametrize("in_logs", [False, True])
def test_jaegers_export(load, in_logs):
    text = {"gen_ai.input.messages": json.dumps([{"role": "user", "content": "Task"}])}
    logs = [{"fields": tags({"event": "gen_ai.user.message", "content": "Task"})}]
    usage = {"gen_ai.usage.input_tokens": 90}
    spans = [
        jaeger_span("outer", text),
        jaeger_span("call", usage | ({} if in_logs else text), "outer", logs=logs * in_logs),
        jaeger_span("failed", text | {"error": True}),
    ]
    [request] = load({"data": [{"traceID": "t", "spans": spans}]}).traces[0].requests
    assert request.messages == [{"role": "user", "content": "Task"}]
    assert (request.sent_s, request.end_s) == (START_S + 1, START_S + 3.5)
    assert request.usage.prompt_tokens == 90


# Lists of messages


def listed(*replies):
    pairs = (
        [{"role": "user", "content": "On"}, {"role": "assistant", "content": "A"} | r]
        for r in replies
    )
    return [m | {"ts": ms(i)} for i, m in enumerate(m for pair in pairs for m in pair)]


@pytest.mark.parametrize(
    ("model", "counts", "expected"),
    [
        ("gpt", [(100, 0), (120, 90)], [(100, 0), (120, 90)]),
        ("gemini", [(100, 20), (30, 90)], [(120, 20), (120, 90)]),
        ("claude", [(3, 97), (3, 117)], [(100, None), (120, None)]),
        ("deepseek", [(0, 100)], [(100, None)]),
    ],
)
def test_clines_counts(load, model, counts, expected):
    about = {"modelInfo": {"modelId": model, "providerId": "p"}}
    metrics = ({"tokens": {"prompt": p, "cached": c, "completion": 9}} for p, c in counts)
    found = load(listed(*(about | {"metrics": each} for each in metrics)))
    assert [turn.usage for turn in turns(found)] == [Usage(*each, 9) for each in expected]
    assert (turns(found)[0].model, turns(found)[0].at_s) == (model, START_S)


@pytest.mark.parametrize(
    "usage",
    [
        {
            "prompt_tokens": 90,
            "prompt_tokens_details": {"cached_tokens": 60},
            "completion_tokens": 9,
        },
        {"input_tokens": 30, "cache_read_input_tokens": 60, "output_tokens": 9},
        {"input_tokens": 90, "input_tokens_details": {"cached_tokens": 60}, "output_tokens": 9},
    ],
)
@pytest.mark.parametrize("system", [None, "Rules"])
def test_replies_that_carry_their_usage_and_model(load, usage, system):
    messages = listed({"usage": usage, "model": "m"}, {"model": "n"})
    found = load({"system": system, "messages": messages})
    assert [(t.usage, t.model) for t in turns(found)] == [(Usage(90, 60, 9), "m"), (None, "n")]
