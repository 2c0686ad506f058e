"""Whole runs on the embedded engine."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from helpers import ROOT, contents, counts, lines

import rig


@pytest.mark.parametrize("actions", ["tool", "text"])
@pytest.mark.lengthy
def test_a_scripted_study(cli, study, actions):
    options = ("--policy", "mask-5", "--policy", "compact", "--set", f"agent.actions={actions}")
    ran = cli("run", study, *options, "--json")
    eager, masked, compact = ran.json["arms"]
    assert [arm["resolved"] for arm in (eager, masked, compact)] == [1, 1, 1]
    assert masked["prompt_tokens"] < eager["prompt_tokens"] > compact["prompt_tokens"]
    assert masked["uncached_tokens"] > 2 * eager["uncached_tokens"]
    # With nothing edited, each token is computed once: as prompt, or as output but for the last.
    calls = [c for c in lines("runs/study/calls.jsonl") if c["kind"] == "agent"][:12]
    computed = eager["uncached_tokens"] + sum(call["output_tokens"] - 1 for call in calls[:-1])
    assert computed == eager["peak_prompt_tokens"]
    assert [call["call"] for call in calls] == list(range(1, 13))
    assert all(0 < call["first_token_s"] < call["end_s"] - call["start_s"] for call in calls)
    assert min(eager["model_s"], eager["tool_s"], eager["other_s"]) > 0
    assert eager["energy_j"] is eager["net_energy_j"] is None
    assert (ran.json["source"], ran.json["warnings"]) == ("scripted", [])
    assert [contrast["gate"] for contrast in ran.json["contrasts"]] == [None, None]
    assert cli("report", "runs/study", "--json").json == ran.json
    text = cli("report", "runs/study", "--details").out
    for words in (
        "[scripted]",
        "each prepared reply in one pass",
        "Energy was not measured",
        "Too few tasks",
    ):
        assert words in text
    assert "left" in ran.err
    attempt = lines("runs/study/attempts.jsonl")[0]
    trajectory = json.loads(Path("runs/study", attempt["trajectory"]).read_text())
    assert trajectory["trajectory_format"] == "mini-swe-agent-1.1"
    assert (trajectory["source"], trajectory["info"]["exit_status"]) == ("scripted", "Submitted")


def test_the_python_api(study, tmp_path, monkeypatch, capsys):
    settings = {"tasks.ids": [], "agent.max_calls": 7}
    results = rig.run(study, out=tmp_path / "run", settings=settings, limit=3)
    sums = results.calls.groupby("arm")["uncached_tokens"].sum()
    assert dict(sums / 3) == pytest.approx(dict(results.arms["uncached_tokens"]))
    assert list(results.attempts["status"]) == ["LimitsExceeded"] * 6
    assert list(results.arms["resolved"]) == [0, 0]
    masked = results.contrasts.loc["mask-2"]
    assert masked["rho_star_ci"][0] < masked["rho_star"] < masked["rho_star_ci"][1]
    turned = rig.load(tmp_path / "run", baseline="mask-2").contrasts.loc["eager"]
    assert (masked["verdict"], turned["verdict"]) == ("saves_below", "saves_above")
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path / "run")])
    runpy.run_path(str(ROOT / "analysis/call_by_call.py"))
    assert "mask-2" in capsys.readouterr().out


def test_a_users_policy_may_print_and_is_told_when_it_does_nothing(cli, study):
    Path("my [b]policy.py").write_text("def idle(history):\n  print('hi')\n  return history")
    ran = cli("run", study, "--policy", "my [b]policy.py:idle", "--max-calls", 3, "--json")
    assert ran.json["contrasts"][0]["verdict"] == "same"
    assert "my [b]policy.py:idle never changed a prompt" in ran.err
    assert (
        "my [b]policy.py:idle never changed a prompt"
        in cli("report", "runs/study", "--details").out
    )


def test_a_policy_that_failed_can_be_mended_but_a_measured_one_cannot_change(cli, study):
    run = ("run", study, "--policy", "p.py:f", "--max-calls", 3, "--json")
    Path("p.py").write_text("def f(history):\n  history[len(history) // 5 * 9]\n  return history")
    failed = cli(*run)
    assert failed.status == 2
    assert "p.py, line 2: IndexError" in failed.err
    Path("p.py").write_text("def f(history):\n  return history[:2]")
    summary = cli(*run).json
    assert [(arm["attempts"], arm["calls"]) for arm in summary["arms"]] == [(1, 3), (1, 3)]
    assert len(summary["invalid"]) == 1
    Path("p.py").write_text("def f(history):\n  return history[:1]")
    assert "before its code or settings changed" in cli(*run).err


def test_a_folder_keeps_to_its_study(cli, study):
    first = cli("run", study, "--max-calls", 4, "--json").json
    stored = contents("runs")
    refused = cli("run", study, "--max-calls", 5)
    assert refused.status == 2
    assert "different study: agent.max_calls was 4 and is now 5" in refused.err
    assert cli("run", study, "--max-calls", 4, "--json").json == first
    assert contents("runs") == stored
    assert "not a run's" in cli("run", study, "--out", ".").err
    assert "is a file" in cli("run", study, "--out", study).err


def test_a_torn_last_line_costs_only_its_own_attempt(cli, study):
    run = ("run", study, "--max-calls", 4, "--json")
    whole = cli(*run).json
    attempts, calls = Path("runs/study/attempts.jsonl"), Path("runs/study/calls.jsonl")
    attempts.write_bytes(attempts.read_bytes()[:-30])
    calls.write_bytes(calls.read_bytes()[:-1])
    partial = cli("report", "runs/study", "--json").json
    assert [arm["attempts"] for arm in partial["arms"]] == [1, 0]
    assert partial["contrasts"][0]["verdict"] == "unknown"
    assert "no pair is complete" in cli("report", "runs/study", "--details").out
    assert counts(cli(*run).json) == counts(whole)
    assert len(lines(attempts)) == 2
    assert sum(call["kind"] == "agent" for call in lines(calls)) == 12


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("calls.jsonl", lambda text: text.replace("{", "[", 1), "calls.jsonl, line 1 is damaged"),
        ("calls.jsonl", lambda text: text[:-30], "has 1 call of attempt"),
        ("attempts.jsonl", lambda text: text * 2, "twice"),
        ("manifest.json", lambda text: text.replace('"format": 1', '"format": 9'), "upgrade"),
    ],
)
def test_a_damaged_record_gives_no_figures(cli, study, name, damage, message):
    cli("run", study, "--max-calls", 2)
    path = Path("runs/study", name)
    path.write_text(damage(path.read_text()))
    ran = cli("report", "runs/study")
    assert (ran.status, ran.out) == (2, "")
    assert message in ran.err


def test_the_context_limit_ends_an_attempt_and_not_the_run(cli, study):
    ran = cli("run", study, "--set", "engine.max_context=2300", "--json")
    eager, masked = ran.json["arms"]
    assert (eager["statuses"], eager["resolved"]) == ({"ContextOverflow": 1}, 0)
    assert eager["prompt_tokens"] > 0
    assert (masked["statuses"], masked["resolved"]) == ({"Submitted": 1}, 1)
    assert "ended at the context limit" in ran.err


def test_a_live_model_that_talks_nonsense_is_charged_for_it(cli, study, bubblewrap):
    live = ("--set", "agent.replies=live", "--set", "agent.max_output_tokens=5")
    summary = cli("run", study, *live, "--json").json
    eager = summary["arms"][0]
    assert (summary["source"], eager["statuses"]) == ("measured", {"RepeatedFormatError": 1})
    assert (eager["calls"], eager["format_errors"], eager["output_tokens"]) == (3, 3, 15)


def imported_by(code):
    script = f"import sys\ntry:\n {code}\nfinally:\n print(*sys.modules, file=sys.stderr)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout, set(done.stderr.split())


def test_imports_stay_light_and_quiet():
    _, modules = imported_by("from rig.cli import main; main(['--help'])")
    assert not modules & {"numpy", "pandas", "pydantic", "rich"}
    out, modules = imported_by("import rig.workflows.runs")
    assert out == ""
    assert "minisweagent.agents.default" in modules
    assert not modules & {"litellm", "torch", "transformers"}


def test_the_version_is_the_one_to_cite_and_has_its_upgrade_steps(cli):
    name, version = cli("--version").out.split()
    assert yaml.safe_load((ROOT / "CITATION.cff").read_text())["version"] == version
    assert name == "prefix-rig" and f"## {version}" in (ROOT / "CHANGELOG.md").read_text()
