"""Reading a study's file."""

from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: m\nagent:\n  max_call: 3", "Did you mean 'agent.max_calls'?"),
        ("model: m\nmax_calls: 3", "Did you mean 'agent.max_calls'?"),
        ("modle: m", "Did you mean 'model'?"),
        ("model: m\narms:\n- polcy: eager", "Did you mean 'arms.0.policy'?"),
        ("model: m\nengine: {kind: vlm}", "Did you mean 'vllm'?"),
        ("model: m\nengine: vllm", "'engine' is 'vllm', but should hold keys"),
        ("model: m\narms: [eager, mask5]", "Did you mean 'mask-5'?"),
        ("model: m\narms: [eager, eager]", "two arms are named 'eager'"),
        ("model: m\nagent: {max_calls: 0}", "agent.max_calls is 0"),
        ("model: m\ntasks: {ids: [billsplit]}", "Did you mean 'billsplit-lost-cents'?"),
        ("model: m\nagent:\n\tmax_calls: 3", "line 3: broken YAML"),
        ("model: m\narms: [eager", "line 2: broken YAML"),
        ("model: m\nmodel: n", "line 2: broken YAML: the key 'model' appears twice"),
        ("", "should be YAML"),
        ("model: m\nengine: {kind: vllm, args: --host 0.0.0.0}", "loopback only"),
        ("model: m\nengine: {kind: vllm, args: --api_key=k}", "VLLM_API_KEY"),
        ("model: m\nengine: {url: 'localhost:8000'}", "like http://"),
    ],
)
def test_a_wrong_study(cli, text, message):
    Path("s.yaml").write_text(text)
    ran = cli("run", "s.yaml")
    assert (ran.status, ran.out) == (2, "")
    assert message in ran.err
    assert not Path("runs").exists()


def test_a_study_as_windows_saves_it(cli):
    text = "model: m\n\nagent:\ntasks:\n  ids: [logscan-size-dash]\n"
    Path("s.yaml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    plan = cli("run", "s.yaml", "--dry-run", "--json").json
    assert (plan["tasks"], plan["attempts"]) == (["logscan-size-dash"], 3)
    Path("s.yaml").write_text(text, encoding="utf-16")
    assert "Save it as UTF-8" in cli("run", "s.yaml").err
    assert "Did you mean 'demo'" in cli("run", "dmeo").err


def test_setting_a_whole_section_does_not_drop_a_flag(cli, recordings):
    flags = ("--max-calls", 2, "--set", "agent={replies: scripted}", "--json")
    assert cli("predict", *recordings, *flags).arms["eager"]["calls"] == 2


def test_paths_in_a_study_start_at_its_folder(cli):
    Path("sub").mkdir()
    Path("sub/p.py").write_text("def f(history, n=1): return history")
    Path("sub/s.yaml").write_text("model: m\narms: [eager, 'p.py:f:n=2']")
    assert cli("run", "sub/s.yaml", "--dry-run", "--json").json["arms"] == ["eager", "p.py:f:n=2"]
