"""`rig run --dry-run`, and the quality gate on scores."""

import json
import re
from pathlib import Path

import pytest
from helpers import ROOT
from made_up_run import write_made_up_run

import rig
from rig.report.answer.comparisons import sentence

ROW = {"problem_statement": "", "FAIL_TO_PASS": ["t"], "image": "i", "eval_script": "s"}
ROW |= {"base_commit": "2" * 40, "patch": "--- a/a.py\n+++ b/a.py\n@@ -1 +1 @@\n-a\n+b\n"}


@pytest.fixture
def plan(cli):
    """Plans a live study of two arms, on so many tasks that each have their own repository."""

    def dry_run(tasks, *more):
        rows = [ROW | {"instance_id": f"t{i}", "repo": f"r/{i}"} for i in range(tasks)]
        Path("rows.json").write_text(json.dumps(rows))
        Path("s.yaml").write_text(
            "{model: none, arms: [eager, mask-5], tasks: {source: rows.json}}"
        )
        return cli("run", "s.yaml", "--dry-run", *more)

    return dry_run


def test_without_a_pilot_the_assumptions_are_stated(plan):
    found = plan(400, "--json").json
    power = found["power"]
    # By the textbook: (1.96 + 0.84)² x (0.1 - 0.05²) / 0.05² = 306 tasks.
    assert power["tasks_needed"] == pytest.approx(306, rel=0.05)
    assert power["study_hours"] == pytest.approx(2 * 14.65)  # twice the paper's 400 attempts
    assert power["hours_needed"] == pytest.approx(power["tasks_needed"] / 400 * 2 * 14.65)
    assert (power["source"], found["warnings"]) == ("assumed", [])
    smaller = plan(400, "--loss", 2.5, "--json").json["power"]
    assert smaller["tasks_needed"] == pytest.approx(4 * 312, rel=0.05)
    text = " ".join(plan(400).out.split())
    assert text.startswith("This takes about 29.3 hours. Its 400 tasks")
    assert "of 80% to show a loss of 5 points" in text
    assert "assumes that two policies differ in outcome on 10% of the tasks" in text
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("tasks", "more", "warning"),
    [
        (6, ("--set", "protocol.repeats=30"), "it has only 6 tasks. Repeats do not count"),
        (50, (), "unless it resolves more"),
        (100, (), "only about 3"),
        (400, ("--limit", 20), "it has only 20 tasks"),
        (400, ("--policy", "eager"), "it has only one arm"),
        (400, ("--set", "agent.replies=scripted"), "its replies are scripted"),
    ],
)
def test_a_study_that_cannot_reach_the_gate_is_told(plan, tasks, more, warning):
    (found,) = plan(tasks, *more, "--json").json["warnings"]
    assert warning in found


def test_the_shards_of_a_study_reach_the_gate_together(plan):
    assert plan(400, "--shard", "1/20", "--json").json["warnings"] == []


def test_a_pilot_gives_the_disagreement_and_the_pace(plan, tmp_path):
    solved = {"eager": range(10), "mask-5": range(4, 14), "other": range(20, 38)}
    write_made_up_run(tmp_path / "pilot", 38, list(solved), lambda arm, t: t in solved[arm])
    block = {"block": "eager", "start": "s", "arm": "eager", "start_s": -60, "ready_s": 0}
    block |= {"repeat": 1, "shard": 1, "reset": True, "idle_w": None}
    Path("pilot/blocks.jsonl").write_text(json.dumps(block) + "\n")
    power = plan(100, "--pilot", "pilot", "--json").json["power"]
    assert (power["source"], power["disagreement"]) == ("pilot", (8 + 1) / (38 + 2))
    low, high = power["tasks_needed_ci"]
    assert low < power["tasks_needed"] < high
    assert power["tasks_needed"] == pytest.approx(2.8**2 * 0.2225 / 0.05**2, rel=0.03)
    each_s = sum(rig.load("pilot").arms["wall_s"][:2] + 1)  # a second of grading
    assert power["study_hours"] == pytest.approx((100 * each_s + 20 * 60) / 3600)
    wrong = plan(100, "--pilot", "pilot", "--set", "tasks.kind=localization")
    assert (wrong.status, "holds patch tasks" in wrong.err) == (2, True)


def test_arms_that_agree_by_solving_nothing_are_no_good_news(plan, tmp_path):
    write_made_up_run(tmp_path / "pilot", 38, ["eager", "mask-5"], lambda arm, task: False)
    (warning,) = plan(400, "--pilot", "pilot", "--json").json["warnings"]
    assert "baseline reached only 0.0 points" in warning


def test_a_scripted_pilot_says_nothing_of_a_live_study(plan, on_fake):
    assert on_fake("--set", "agent.script=empty").status == 0
    found, assumed = plan(400, "--pilot", "run", "--json").json, plan(400, "--json").json
    assert found["power"] == assumed["power"]
    assert "says nothing of quality, since it is scripted" in found["warnings"][0]


@pytest.mark.parametrize("more", [("--loss", 0), ("--loss", 51), ("--pilot", "absent")])
def test_a_wrong_plan_is_refused(plan, more):
    assert plan(6, *more).status == 2


def test_planning_flags_never_start_a_run(cli, study):
    assert "Add --dry-run" in cli("run", study, "--loss", 3).err


def test_the_manuals_night_can_reach_the_gate(cli, plan, smol):
    manual = (ROOT / "docs/overnight.md").read_text()
    Path("night.yaml").write_text(re.search(r"# night.yaml\n(.*?)```", manual, re.DOTALL)[1])
    plan(1000)
    asked = ("--tasks", "rows.json", "--dry-run", "--card", "rtx-4090", "--json")
    found = cli("run", "night.yaml", *asked).json
    assert (found["warnings"], found["power"]["chance_to_pass_gate"] >= 0.8) == ([], True)
    assert found["power"]["study_hours"] < 12.5


@pytest.mark.parametrize(
    ("base", "lost", "gate"), [(0.5, 0.05, "pass"), (0.5, 0.5, "fail"), (0.04, 0, None)]
)
def test_the_gate_takes_scores(tmp_path, base, lost, gate):
    def score(arm, task):
        return base - lost * (arm == "mask-5" and task % 5 == 0)

    write_made_up_run(tmp_path, 100, ["eager", "mask-5"], score, repos=100, kind="localization")
    summary = rig.load(tmp_path).summary
    (contrast,) = summary["contrasts"]
    assert (contrast["gate"], contrast["delta_resolved_points"]) == (gate, None)
    assert contrast["delta_quality_points"] == pytest.approx(-20 * lost)
    assert summary["arms"][1]["score"] == pytest.approx(base - lost / 5)
    assert ("scored higher on 0 of 100, and lower on 20" in sentence(contrast)) == bool(gate)
