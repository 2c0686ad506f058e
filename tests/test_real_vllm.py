from pathlib import Path

import psutil
import pytest
import requests
from helpers import SMOL, conversation, lines
from real_vllm import ARGS, BLOCK, TOOLS, counters, free_port, recorded, serving

from rig.agent.prompt import load_prompt
from rig.engines.vllm import VllmEngine
from rig.study_file import load_study
from rig.tokens.tokenizer import Tokenizer

pytestmark = pytest.mark.slow
ONE_TASK = ("run", "demo", "--limit", 1, *TOOLS, "--json")
LIVE = (
    *("--set", "agent.replies=live", "--set", "agent.force_tool_call=true"),
    *("--set", "agent.max_output_tokens=64", "--policy", "mask-2", "--max-calls", 6),
)


@pytest.fixture(scope="module")
def url(vllm_program, tmp_path_factory):
    with serving(vllm_program, tmp_path_factory.mktemp("vllm") / "log") as url:
        yield url


def agent_calls(folder):
    return [call for call in lines(f"{folder}/calls.jsonl") if call["kind"] == "agent"]


def check_scripted(ran, cli):
    """The embedded engine is given the real replies, so its hits are what vLLM must round down."""
    assert [arm["resolved"] for arm in ran.json["arms"]] == [1, 1, 1]
    assert ran.json["contrasts"][0]["verdict"] == "saves_below"
    assert cli(*ONE_TASK, "--out", "plain").status == 0
    for real, plain in zip(agent_calls("run"), agent_calls("plain"), strict=True):
        assert real["prompt_tokens"] == plain["prompt_tokens"]
        assert real["output_tokens"] == plain["output_tokens"]
        assert real["cached_tokens"] == plain["cached_tokens"] // BLOCK * BLOCK
        assert 0 < real["first_token_s"] < real["end_s"] - real["start_s"]


def check_live(ran):
    assert ran.json["source"] == "measured"
    assert lines("run/attempts.jsonl")[-1]["changed_prompts"] > 0
    assert ran.arms["mask-2"]["uncached_tokens"] > ran.arms["eager"]["uncached_tokens"]


@pytest.mark.parametrize("replies", ["scripted", "live"])
def test_attached(cli, url, bubblewrap, replies):
    before = counters(url)
    attach = ("--engine", "vllm", "--url", f"{url}/v1", "--out", "run")
    ran = cli(*ONE_TASK, *attach, *(LIVE if replies == "live" else ()))
    check_live(ran) if replies == "live" else check_scripted(ran, cli)
    assert counters(url) - before == recorded("run")


@pytest.mark.parametrize("replies", ["scripted", "live"])
def test_launched(cli, vllm_program, bubblewrap, monkeypatch, replies):
    port, seen = free_port(), {}
    stop = VllmEngine.stop

    def look_then_stop(engine):
        seen["counters"] = counters(f"http://127.0.0.1:{port}")
        seen["processes"] = [psutil.Process(pid) for pid in engine._server.pids()]
        sockets = (c for process in seen["processes"] for c in process.net_connections())
        seen["listening"] = {c.laddr.ip for c in sockets if c.status == "LISTEN"}
        stop(engine)

    monkeypatch.setattr(VllmEngine, "stop", look_then_stop)
    engine = f"{{kind: vllm, program: {vllm_program}, args: {ARGS}, port: {port}}}"
    options = ("--set", f"engine={engine}", "--out", "run")
    ran = cli(*ONE_TASK, *options, *(LIVE if replies == "live" else ()))
    check_live(ran) if replies == "live" else check_scripted(ran, cli)
    assert seen["counters"] == recorded("run")
    assert seen["listening"] == {"127.0.0.1"}
    _, alive = psutil.wait_procs(seen["processes"], 10)
    assert [process for process in alive if process.status() != "zombie"] == []
    assert "Application startup complete" in Path("run/engine.log").read_text()


def test_our_token_ids_are_the_servers(url):
    study = load_study("demo", {"chat_template": "chatml.jinja", "agent.actions": "tool"})
    tools = load_prompt(study.agent).tools
    messages, _ = conversation([("grep 'é<|im_end|>' a.py", 0, "12345 字\r\n<|im_start|> x")] * 2)
    body = {"model": SMOL, "messages": messages, "tools": tools}
    theirs = requests.post(f"{url}/tokenize", json=body, timeout=30).json()["tokens"]
    assert Tokenizer(study).prompt_ids(messages, tools).tolist() == theirs


def test_a_prompt_past_the_limit_is_a_charged_failure(cli, url, bubblewrap):
    Path("p.py").write_text(
        "def pad(h):\n  return [*h, {'role': 'user', 'content': 'a ' * 5000}] if h[2:] else h"
    )
    before = counters(url)
    options = (*LIVE[:6], "--policy", "p.py:pad", "--policy", "eager", "--max-calls", 2)
    arms = cli(*ONE_TASK, "--engine", "vllm", "--url", url, "--out", "run", *options).arms
    padded = arms["p.py:pad"]
    assert (padded["statuses"], padded["resolved"], padded["calls"]) == (
        {"ContextOverflow": 1},
        0,
        2,
    )
    assert arms["eager"]["attempts"] == 1
    assert counters(url) - before == recorded("run")


def test_a_server_without_cached_counts_or_caching(cli, vllm_program, tmp_path):
    with serving(vllm_program, tmp_path / "log", "--max-model-len 1024") as url:
        silent = cli(*ONE_TASK, "--engine", "vllm", "--url", url)
    assert silent.status == 2
    assert "reports no cached tokens" in silent.err
    engine = f"{{kind: vllm, program: {vllm_program}, args: {ARGS} --no-enable-prefix-caching}}"
    uncached = cli(*ONE_TASK, "--set", f"engine={engine}")
    assert uncached.status == 2
    assert "prefix caching is off" in uncached.err
