"""The live path, with a fake server for replies that no small model would give."""

import json
from pathlib import Path

import pytest
from helpers import bash, lines

from rig.settings.study import TaskSettings
from rig.study.tasks.load import load_tasks

LIVE = ("--set", "agent.replies=live", "--policy", "eager", "--json")
SUBMIT = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT && git diff"
pytestmark = pytest.mark.usefixtures("bubblewrap")


def test_a_live_agent_works_in_the_sandbox_and_is_graded(on_fake, fake):
    gold = load_tasks(TaskSettings())[0].patch
    parallel = bash("pwd", "Line\u2028separator", "a") | {"reasoning": "Hmm."}
    parallel["tool_calls"] += [bash("exit 3", call_id="b")["tool_calls"][0] | {"index": 1}]
    fake.replies = [
        parallel,
        {"content": "I forgot to call a tool."},
        bash(f"{SUBMIT} && false"),
        bash(f"git apply <<'EOF'\n{gold}EOF"),
        bash(SUBMIT),
    ]
    arm = on_fake(*LIVE, "--set", "agent.prompt=swebench").arms["eager"]
    assert (arm["resolved"], arm["calls"], arm["format_errors"]) == (1, 5, 1)
    assert len(lines("run/calls.jsonl")) == len(fake.requests) + fake.references
    last = fake.requests[-1]
    assert "<pr_description>" in last["messages"][1]["content"]
    assert last["tools"][0]["function"]["name"] == "bash"
    reply, first, second, error = last["messages"][2:6]
    assert (reply["content"], reply["reasoning"]) == ("Line\u2028separator", "Hmm.")
    assert first == {
        "role": "tool",
        "tool_call_id": "a",
        "content": "<returncode>0</returncode>\n<output>\n/testbed\n</output>",
    }
    assert "<returncode>3<" in second["content"]
    assert "No tool calls found" in error["content"]
    trajectory = Path("run", lines("run/attempts.jsonl")[0]["trajectory"]).read_text()
    assert "I forgot to call a tool." in trajectory
    assert "I forgot to call a tool." not in json.dumps(last)


def test_a_format_error_is_no_observation(on_fake, fake):
    action = {"content": "```mswea_bash_command\necho hello\n```"}
    fake.replies = [action, {"content": "Oops."}, action, action] * 2
    on_fake(*LIVE, "--policy", "mask-1", "--max-calls", 4, "--set", "agent.actions=text")
    seen = [m["content"] for m in fake.requests[-1]["messages"][2:] if m["role"] == "user"]
    assert [text[:12] for text in seen] == ["Old environm", "Format error", "<returncode>"]


def test_commands_that_cannot_run_cost_only_their_turn(on_fake, fake):
    fake.replies = [bash(c) for c in (["ls"], "a\0b", "#" * 200_000, "echo \ud800", SUBMIT)]
    assert on_fake(*LIVE).arms["eager"]["statuses"] == {"Submitted": 1}
    seen = [m["content"] for m in fake.requests[-1]["messages"] if m["role"] == "tool"]
    assert ["<exception>" in text for text in seen] == [True, True, True, False]


def test_the_time_cap(on_fake, fake):
    fake.replies = [bash("sleep 1.1")] * 3
    arm = on_fake(*LIVE, "--set", "agent.max_seconds=1").arms["eager"]
    assert (arm["statuses"], arm["calls"]) == ({"TimeExceeded": 1}, 1)
    assert arm["tool_s"] >= 1.1
