"""Reading other agents' logs."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import (
    MASK,
    conversation,
    write_recordings,
)

import rig
from rig.core.errors import BadInput
from rig.logs.load import load_recordings
from rig.policies.check import find_problem


def read(*paths):
    return load_recordings(paths, 10**6)


@pytest.fixture
def samples(shared):
    return shared / "data/trajectories/samples"


def raw_lines(path):
    return [json.loads(line) for line in path.read_text().split("\n") if line]


@pytest.mark.parametrize(
    "kind",
    ["mini-v1", "mini-v2", "swe-agent", "atif", "claude-code", "codex", "openai-messages"],
)
def test_every_sample_gives_prompts_that_can_be_sent(samples, kind):
    found = read(samples / kind)
    assert found.problems == []
    assert len(found.traces) >= len(list((samples / kind).iterdir()))
    for trace in found.traces:
        assert find_problem(trace.messages) is None
        assert {trace.messages[i]["role"] for i in trace.actions} <= {"user", "tool"}
        assert min(trace.actions, default=10**6) > trace.turns[0].history  # never the task
    assert any(trace.actions for trace in found.traces)


def test_the_archives_add_up_to_what_their_providers_reported(deepseek, shared, tmp_path):
    found = read(deepseek[0])
    usages = [turn.usage for trace in found.traces for turn in trace.turns if turn.usage]
    assert (len(found.traces), len(usages)) == (88, 7025)
    assert sum(usage.prompt_tokens for usage in usages) == 155_767_085
    assert sum(usage.cached_tokens for usage in usages) == 152_740_224
    shutil.unpack_archive(shared / "data/trajectories/mini-v2-reasoner.tar.xz", tmp_path)
    found = read(tmp_path)
    assert found.gaps["trajectories without a model call, left out"] == 3
    assert all(trace.turns[0].reply["reasoning"] for trace in found.traces)


def test_claude_code_merges_a_replys_lines_and_adds_up_its_usage(samples):
    file = samples / "claude-code/turn-2.jsonl"
    last = {e["message"]["id"]: e["message"] for e in raw_lines(file) if e["type"] == "assistant"}
    (trace,) = read(file).traces
    kinds = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")
    expected = [sum(message["usage"][kind] for kind in kinds) for message in last.values()]
    assert [turn.usage.prompt_tokens for turn in trace.turns] == expected
    assert any("reasoning" in turn.reply for turn in trace.turns)
    assert trace.gaps["trajectories without their system prompt"] == 1


def test_codex_keeps_parallel_calls_and_names_encrypted_reasoning(samples):
    (file,) = (samples / "codex").glob("rollout*")
    (trace,) = (found := read(file)).traces
    assert sum(turn.usage is not None for turn in trace.turns) == 66
    assert max(len(turn.reply.get("tool_calls", ())) for turn in trace.turns) > 1
    assert found.gaps["encrypted pieces of reasoning, left out"] > 0


def test_an_atif_continuation_is_followed_and_its_copied_steps_are_not_calls(samples):
    first, second = read(samples / "atif/trajectory.json").traces
    steps = json.loads((samples / "atif/trajectory.cont-1.json").read_text())["steps"]
    fresh = [s for s in steps if s["source"] == "agent" and not s.get("is_copied_context")]
    assert first.turns and len(second.turns) == len(fresh)


MESSAGES = [*conversation([("ls", 0, "é.py")] * 2)[0], {"role": "assistant", "content": "Done."}]
LINE = json.dumps({"messages": MESSAGES}, ensure_ascii=False)
AS_PARTS = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in MESSAGES]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + LINE,
        f"\r\n{LINE}\r\n\r\n",
        json.dumps(MESSAGES, indent=2).replace("\n", "\r\n"),
        json.dumps(AS_PARTS),
        "\n\n".join(map(json.dumps, MESSAGES)),
    ],
)
def test_a_file_as_users_save_it(tmp_path, text):
    (tmp_path / "log.txt").write_bytes(text.encode())
    (trace,) = read(tmp_path / "log.txt").traces
    assert [*trace.messages, trace.turns[-1].reply] == MESSAGES


def test_null_content_is_empty(tmp_path):
    (tmp_path / "a.json").write_text(LINE.replace('"Thought 0."', "null"))
    assert read(tmp_path).traces[0].messages[2]["content"] == ""


def test_bad_files_are_named_and_do_not_stop_the_rest(cli, tiny):
    files = {
        "cut.jsonl": f"{LINE}\n{LINE[:-40]}",
        "empty.json": "",
        "other.json": '{"version": 3}',
        "role.jsonl": f"{LINE}\n{LINE.replace('system', 'narrator')}\n",
    }
    for name, text in files.items():
        Path(name).write_text(text)
    Path("wide.json").write_text(LINE, encoding="utf-16")
    ran = cli("predict", ".", "--model", tiny, "--json")
    assert ran.arms["eager"]["attempts"] == 1
    for words in (
        "cut.jsonl, line 2 is not JSON, or is cut off",
        "empty.json is empty",
        "other.json: it is in none of the known formats",
        "role.jsonl, line 2: the role 'narrator' is unknown",
        "wide.json is not UTF-8",
    ):
        assert words in ran.err


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "huge.json").open("w") as file:
        file.truncate(500_000_001)
    with pytest.raises(BadInput, match="larger than the limit of 500 MB"):
        read(tmp_path)


def test_a_request_log_saved_as_one_array_is_still_a_request_log(tmp_path):
    requests = [{"model": "m", "messages": MESSAGES[:end]} for end in (2, 4, 6)]
    (tmp_path / "log.json").write_text(json.dumps(requests))
    (trace,) = read(tmp_path).traces
    assert [request.messages for request in trace.requests] == [r["messages"] for r in requests]


def test_a_null_count_is_unknown_and_a_word_is_named(tmp_path):
    def with_count(tokens):
        reply = {"role": "assistant", "content": "Hello.", "usage": {"input_tokens": tokens}}
        events = [
            {"uuid": "a", "type": "user", "message": {"role": "user", "content": "Hi."}},
            {"uuid": "b", "parentUuid": "a", "type": "assistant", "message": reply},
        ]
        (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, events)))
        return read(tmp_path).traces[0].turns[0].usage

    assert with_count(7).prompt_tokens == 7
    assert with_count(None) is None
    with pytest.raises(BadInput, match="input_tokens must be a number of tokens, not 'N/A'"):
        with_count("N/A")


def test_a_recording_is_known_by_its_content(cli, tiny):
    for seed, folder in enumerate("xy"):
        write_recordings(folder, 1, turns=4 + 6 * seed, seed=seed)
        Path(folder, f"{seed}-0.json").rename(f"{folder}/chat.json")
    options = ("--model", tiny, "--json", "--out")
    calm = cli("predict", "x", "y", *MASK, *options, "calm").json
    cli("predict", "x", "y", "--policy", "eager", *options, "run")
    Path("x/chat.json").rename("x/renamed.json")
    assert cli("predict", "y", "x", *MASK, *options, "run").status == 0
    ours, theirs = (
        rig.load(f).attempts.set_index(["arm", "task"]).sort_index() for f in ("run", "calm")
    )
    assert ours["prompt_tokens"].equals(theirs["prompt_tokens"])
    assert cli("report", "run", "--json").json["contrasts"] == calm["contrasts"]
