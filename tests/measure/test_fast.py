"""The fast design, and a study on several cards."""

import json
import signal
import subprocess
import sys
import threading
from collections import Counter, defaultdict
from pathlib import Path

import httpx
import numpy as np
import pytest
import yaml
from fakes import FakeCard, install_cards
from helpers import ROOT, bash, counts, eventually, lines
from real_vllm import TOOLS, serving

import rig
from rig.core.betting import bounds, decide
from rig.core.errors import Disturbed
from rig.measure.loop.devices import on_each
from rig.record.gate_decisions import decision, seeded_order
from rig.record.load import read_record
from rig.record.views import unpack
from rig.results.power import PowerAssumptions
from rig.results.projection import pace_of
from rig.study.tasks import workspaces

FAST = ("--set", "protocol.design=fast")
ROTATED = pytest.param((), marks=pytest.mark.exhaustive)
TASKS = ("--set", "tasks.ids=[billsplit-lost-cents, logscan-size-dash]")
ARMS = ("--policy", "mask-3", "--policy", "mask-99", "--policy", "summary:trigger=2500,length=20")


def prompts(folder):
    found = {}
    for file in Path(folder).glob("trajectories/*/*.json"):
        if (each := json.loads(file.read_text()))["valid"]:
            found[each["arm"], each["instance_id"]] = [c.prompt for c in unpack(each["views"])]
    return found


def check_same_as_rotated(run, sent_tokens):
    """`sent_tokens` reads the server's own counter."""
    rotated = run(*TASKS, *ARMS, "--out", "rotated", "--json").json
    before = sent_tokens()
    fast = run(*TASKS, *ARMS, *FAST, "--out", "fast", "--json").json
    assert counts(fast) == counts(rotated)
    assert [arm["resolved"] for arm in fast["arms"]] == [2, 2, 2, 2]
    assert prompts("fast") == prompts("rotated")
    calls = lines("fast/calls.jsonl")
    assert sent_tokens() - before == sum(c["prompt_tokens"] for c in calls if not c.get("shared"))
    first_half = [call for call in calls if call["source"] == "scripted" and call["attempt_id"]]
    shared = Counter(call["arm"] for call in first_half if call.get("shared"))
    assert (shared["eager"], shared["mask-3"]) == (0, 2 * 4)
    assert shared["mask-99"] == sum(call["arm"] == "eager" for call in first_half)


@pytest.mark.lengthy
def test_fast_gives_what_rotated_gives_and_sends_a_shared_call_once(on_fake, fake):
    check_same_as_rotated(on_fake, lambda: fake.counters["prompt_tokens_total"])


@pytest.mark.exhaustive
def test_so_it_does_on_real_vllm(cli, study, tiny_vllm):
    def sent_tokens():
        text = httpx.get(f"{tiny_vllm}/metrics").text.splitlines()
        return sum(float(s.split()[-1]) for s in text if s.startswith("vllm:prompt_tokens_total"))

    attach = ("--engine", "vllm", "--url", tiny_vllm, "--set", "engine.random_weights=false")
    check_same_as_rotated(lambda *args: cli("run", study, *attach, *args), sent_tokens)


@pytest.mark.lengthy
def test_an_engine_that_takes_one_call_at_a_time_can_run_it_too(cli, study):
    assert counts(cli("run", study, *FAST, "--json").json) == counts(
        cli("run", study, "--out", "rotated", "--json").json
    )


@pytest.mark.lengthy
def test_only_a_sample_is_timed_and_the_report_says_so(on_fake, cli):
    found = on_fake(*TASKS, *FAST, "--set", "protocol.timed_tasks=1", "--json").json
    assert [(arm["attempts"], arm["timed_attempts"]) for arm in found["arms"]] == [(2, 1)] * 2
    assert all(arm["model_s"] > 0 and arm["cached_tokens"] > 0 for arm in found["arms"])
    assert "rest on 4 attempts, made many at once. Seconds and joules rest on 2" in str(
        found["notes"]
    )
    assert cli("bundle", "run", "--out", "b.zip").status == 0
    assert cli("report", "b.zip", "--export", "out", "--json").json["arms"] == found["arms"]
    more = on_fake(*TASKS, *FAST, "--json").json
    assert [arm["timed_attempts"] for arm in more["arms"]] == [2, 2]
    assert len(lines("run/attempts.jsonl")) == 4
    plan = on_fake(*TASKS, *FAST, "--dry-run", "--pilot", "run", "--json").json
    assert plan["hours"] == pytest.approx(more["study_hours"])


class Replies:
    """A live model's, by the prompt, since attempts that run at once come in any order."""

    def __init__(self, fake, command):
        self._own, self._command = threading.local(), command
        fake.replies, fake.before = self, lambda body: setattr(self._own, "body", body)

    def pop(self, _):
        messages = self._own.body["messages"]
        return bash(self._command(messages), call_id=f"c{len(messages)}")


SUBMIT = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT; "
LIVE = (*FAST, "--set", "agent.replies=live")


def test_what_an_arm_does_after_the_split_stays_its_own(on_fake, fake, bubblewrap):
    def command(messages):
        turn, who = len(messages) // 2, "masked" if "omitted" in str(messages) else "whole"
        if turn < 7:
            return f"echo {turn}-{who} | tee -a notes /tmp/notes; sleep 0.05"
        return SUBMIT + "cat notes /tmp/notes"

    Replies(fake, command)
    assert on_fake(*LIVE, "--set", "tasks.grade=false", "--json").json
    patches = {
        a["arm"]: Path(f"run/patches/{a['patch']}.patch").read_text()
        for a in lines("run/attempts.jsonl")
    }
    assert patches["eager"].split() == [f"{turn}-whole" for turn in range(1, 7)] * 2
    split = [f"{turn}-{'masked' if turn > 3 else 'whole'}" for turn in range(1, 7)]
    assert patches["mask-2"].split() == split * 2


def test_a_replay_writes_as_many_tokens_as_the_model_did(on_fake, fake, bubblewrap):
    Replies(fake, lambda messages: "ls" if len(messages) < 6 else SUBMIT)
    assert on_fake(*LIVE, "--set", "tasks.grade=false", "--json").json
    written = defaultdict(list)
    for call in lines("run/calls.jsonl"):
        written[call["source"]] += [call["output_tokens"]] * (call["kind"] == "agent")
    assert sorted(written["replayed"]) == sorted(written["measured"]) != []


@pytest.fixture
def many_tasks(tmp_path):
    """Each is resolved by a patch that makes a file."""
    for n in range(40):
        (folder := tmp_path / f"tasks/t{n}/repo").mkdir(parents=True)
        (folder / "a.txt").write_text("a")
        test = "test -e made && echo PASSED made"
        task = {"problem_statement": f"Task {n}.", "test_command": test, "FAIL_TO_PASS": ["made"]}
        (folder.parent / "task.yaml").write_text(yaml.safe_dump(task | {"log_parser": "pytest"}))
    return "--tasks", tmp_path / "tasks", "--concurrency", 2, "--set", "protocol.timed_tasks=2"


@pytest.mark.lengthy
def test_a_hopeless_arm_is_dropped_and_the_run_ends_once_all_are_decided(
    on_fake, fake, many_tasks, bubblewrap, cli, monkeypatch
):
    bad, real = seeded_order([f"t{n}" for n in range(40)], 0)[2], workspaces.local_workspace

    def one_cannot_be_set_up(task, *more):
        if task.instance_id == bad:
            raise Disturbed("cannot set up")
        return real(task, *more)

    monkeypatch.setattr(workspaces, "local_workspace", one_cannot_be_set_up)

    def command(messages):
        if len(messages) == 2:
            return "seq 99"
        return SUBMIT + (
            "true" if "omitted" in str(messages) else "echo 1 >made; git add -A; git diff --cached"
        )

    Replies(fake, command)
    arms = (
        "--policy",
        "trim:head=1,tail=1",
        "--policy",
        "mask-9",
        "--set",
        "protocol.gate_points=20",
    )
    ran = on_fake(*LIVE, *many_tasks, *arms, "--json")
    eager, hopeless, equal = ran.json["arms"]
    assert [each["decision"] for each in ran.json["contrasts"]] == ["worse", "pass"]
    assert hopeless["attempts"] < 16 < equal["attempts"] == eager["attempts"] < 40
    assert ran.json["planned_attempts"] == ran.json["valid_attempts"]
    assert "not all finished" not in str(ran.json["warnings"])
    own_model = "--prices", "flat", "--model", fake.model  # the fake counts words, not tokens
    live = cli("predict", "run", *arms[:2], "--live", "run", *own_model, "--json").json
    assert "did worse in your live run" in live["recommendation"]["sentence"]
    calls = len(fake.requests)
    assert on_fake(*LIVE, *many_tasks, *arms, "--json").json == ran.json
    assert len(fake.requests) == calls


def test_a_pilot_is_the_start_of_the_study_and_a_later_arm_does_not_slow_its_pace(
    on_fake, fake, many_tasks, bubblewrap
):
    Replies(fake, lambda _: SUBMIT)
    asked = *LIVE, *many_tasks, "--limit", 2, "--policy", "mask-1", "--json"
    assert on_fake(*asked).json
    first = seeded_order([f"t{n}" for n in range(40)], 0)[:2]
    assert {line["task"] for line in lines("run/attempts.jsonl")} == set(first)
    assert on_fake(*asked, "--policy", "mask-2").json
    record = read_record(Path("run"))
    before = pace_of(record).crowded_s
    for line in [*record.blocks, *record.attempts]:
        if line.arm == "mask-2" and getattr(line, "crowded_s", None):
            line.crowded_s = tuple(each + 86400 for each in line.crowded_s)
        elif line.arm == "mask-2" and line.task:
            line.start_s += 86400
    assert pace_of(record).crowded_s == pytest.approx(before, abs=1e-3)


@pytest.mark.lengthy
def test_a_policy_that_hangs_does_not_use_up_the_baselines_time(on_fake):
    Path("p.py").write_text(
        "def slow(history):\n    while history[2:]: __import__('time').sleep(.1)\n    return "
        "history"
    )
    arms = on_fake(*FAST, "--policy", "p.py:slow", "--set", "agent.max_seconds=5", "--json").json[
        "arms"
    ]
    assert [list(arm["statuses"]) for arm in arms] == [["Submitted"], ["TimeExceeded"]]


@pytest.mark.lengthy
def test_policies_that_save_files_or_fork_give_what_rotated_gives(on_fake):
    arms = ("--policy", "offload:over=200,preview=9", "--policy", "fork")
    assert counts(on_fake(*arms, *FAST, "--json").json) == counts(
        on_fake(*arms, "--out", "r", "--json").json
    )


def test_a_baseline_that_solves_nothing_lets_no_arm_pass():
    assert decision(np.zeros(500), np.zeros(500), 5) is None
    assert decision(np.ones(500), np.ones(500), 5) == "pass"


@pytest.mark.lengthy
def test_a_fault_costs_only_the_task_that_it_hit(on_fake, fake):
    fake.before = lambda _: ("crashed", 500) if len(fake.requests) == 22 else None
    found = on_fake(*TASKS, *FAST, "--json").json
    assert found["invalid"]
    assert counts(found) == counts(on_fake(*TASKS, "--out", "rotated", "--json").json)


def kill_in_each_half(command, folder):
    """Gives the summary of the run that then goes to its end."""
    command = [sys.executable, "-m", "rig", "run", *map(str, command), "--out", folder, "--json"]
    for file in (folder / "attempts.jsonl", folder / "replays.jsonl"):
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
            eventually(lambda file=file: file.exists() and file.stat().st_size, 900)
            process.send_signal(signal.SIGKILL)
    found = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert found["valid_attempts"] == found["planned_attempts"]
    assert sum(line["valid"] for line in lines(folder / "replays.jsonl")) == found["valid_attempts"]
    return found


@pytest.mark.lengthy
def test_a_run_that_is_killed_in_each_half_goes_on(study, fake, tmp_path):
    attach = ("--engine", "vllm", "--url", fake.url, "--set", "engine.random_weights=false")
    found = kill_in_each_half([study, *attach, *TASKS, *FAST, "--concurrency", 1], tmp_path / "run")
    assert [arm["resolved"] for arm in found["arms"]] == [2, 2]


@pytest.mark.exhaustive
def test_so_does_a_live_model_on_real_vllm(vllm_program, smol, bubblewrap, tmp_path):
    settings = [
        "agent.max_output_tokens=96",
        "agent.force_tool_call=true",
        "engine.max_context=8192",
    ]
    options = [part for each in settings for part in ("--set", each)]
    options += [*LIVE, *TASKS, *TOOLS, "--max-calls", 3, "--policy", "trim:head=0,tail=0"]
    with serving(vllm_program, smol, tmp_path / "log", "--enable-prompt-tokens-details") as url:
        command = ["cpu-vllm", "--url", url, "--concurrency", 1, *options]
        assert kill_in_each_half(command, tmp_path / "run")["source"] == "measured"
    assert any(call.get("shared") for call in lines(tmp_path / "run/calls.jsonl"))


SERVER = """#!{python}
import os, sys
sys.path.insert(0, {tests!r})
from fakes import FakeVllm

card = os.environ["CUDA_VISIBLE_DEVICES"]
if os.path.exists(f"{{card}}.dead"):
    sys.exit(1)
server = FakeVllm(sys.argv[2], int(sys.argv[-1]))

def before(_):
    if card == os.environ.get("DIES") and len(server.requests) > int(os.environ["AFTER"]):
        open(f"{{card}}.dead", "w").close()
        os._exit(1)

server.before = before
server.serve_forever()
"""


@pytest.fixture
def on_cards(cli, study, tmp_path, monkeypatch):
    install_cards(monkeypatch, FakeCard("GPU-a", 100), FakeCard("GPU-b", 300))
    monkeypatch.setattr("rig.measure.loop.job.check_card", lambda *_: None)
    monkeypatch.setattr("rig.measure.loop.metered_session.LISTEN_S", 0.02)
    (program := tmp_path / "vllm").write_text(
        SERVER.format(python=sys.executable, tests=str(ROOT / "tests"))
    )
    program.chmod(0o755)
    settings = [f"engine={{kind: vllm, program: {program}}}", "tasks.ids=[]", "tasks.grade=false"]
    settings += ["protocol.shards=4", "protocol.max_restarts=1", "protocol.idle_s=0.02"]
    options = [part for each in settings for part in ("--set", each)]
    return lambda *args: cli("run", study, *options, "--limit", 4, "--json", *args)


@pytest.mark.parametrize("design", [ROTATED, (*FAST, "--concurrency", 1)], ids=["rotated", "fast"])
@pytest.mark.lengthy
def test_two_cards_give_the_counts_of_one_also_if_one_dies(on_cards, monkeypatch, design):
    one = counts(on_cards(*design, "--devices", "1", "--out", "one").json)
    assert counts(on_cards(*design, "--devices", "all", "--out", "two").json) == one
    rows = rig.load("two").attempts
    watts = (rows["energy_j"] / rows["wall_s"] / 200).astype(int).groupby(rows["task"]).agg(set)
    assert {*map(frozenset, watts)} == {frozenset([0]), frozenset([1])}  # each task on one card
    monkeypatch.setenv("DIES", "GPU-b")
    monkeypatch.setenv("AFTER", "22")
    ran = on_cards(*design, "--devices", "0,1", "--out", "died")
    assert "card 1 is left out" in ran.err
    assert counts(ran.json) == one
    rows = rig.load("died").attempts.query("timed")
    assert max((rows["energy_j"] / rows["wall_s"] > 200).groupby(rows["task"]).nunique()) == 1


@pytest.mark.parametrize("design", [ROTATED, FAST], ids=["rotated", "fast"])
@pytest.mark.lengthy
def test_an_arm_that_is_added_is_timed_on_the_card_that_timed_the_others(on_cards, design):
    assert on_cards(*design, "--limit", 3, "--policy", "eager", "--devices", "1", "--out", "r").json
    found = on_cards(*design, "--limit", 3, "--devices", "all", "--out", "r").json
    assert [arm["timed_attempts"] for arm in found["arms"]] == [3, 3]
    arms = ("--policy", "mask-2", "--policy", "mask-3")
    found = on_cards(*design, "--limit", 3, *arms, "--devices", "0", "--out", "r").json
    assert "3 tasks were timed on different cards" in str(found["warnings"])


@pytest.mark.parametrize("devices", ["0,2", "0,0", "one"])
def test_cards_that_are_not_there_are_refused(on_cards, devices):
    assert "some of 0,1" in on_cards("--devices", devices).err


def test_a_stop_on_one_card_lets_the_others_finish_their_work():
    stopped, finished = threading.Event(), []

    def work(card):
        if card == "0":
            raise KeyboardInterrupt
        finished.append(not stopped.wait(0.2))

    with pytest.raises(KeyboardInterrupt):
        on_each(["0", "1"], work, stopped.set)
    assert finished == [True]


def test_shards_pick_their_folders_and_one_report_takes_the_parent(cli, study):
    for shard in ("1/2", "2/2"):
        assert cli("run", study, *TASKS, "--policy", "eager", "--shard", shard).status == 0
    assert Path("runs/study/shard-2-of-2/manifest.json").exists()
    for command in ("report", "grade"):
        assert cli(command, "runs/study", "--json").arms["eager"]["attempts"] == 2
    assert "eager: 2 of 2 attempts passed" in cli("grade", "runs/study").out
    assert "pilot's pace" in cli("run", study, "--dry-run", "--pilot", "runs/study").text
    assert "runs/study/shard-1-of-2" in cli("bundle", "runs/study").err


def test_the_page_is_written_as_the_run_goes(on_fake, fake, monkeypatch):
    monkeypatch.setattr("rig.workflows.finish.PAGE_S", 0)
    seen = set()
    fake.before = lambda _: seen.add(Path("run/report.html").exists())
    assert on_fake().status == 0
    assert seen == {False, True}


def test_a_terminal_shows_the_arms_and_the_end(on_fake, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    shown = on_fake(*FAST).err
    assert all(words in shown for words in ("Resolved", "mask-2", "to end at about"))


def studies(loss, count, tasks=500):
    """The arms disagree on a tenth of the tasks, beyond those that are lost."""
    random = np.random.default_rng(1)
    chances = [0.05 + loss, 0.9 - loss, 0.05]
    return [decide(random.choice([-1.0, 0, 1], tasks, p=chances), 0.05) for _ in range(count)]


def test_the_gate_holds_with_a_look_after_every_task():
    assert np.mean([found == "pass" for found, _ in studies(0.05, 2000)]) <= 0.05
    planned = PowerAssumptions(0.1, ["r"], fast=True).chance_to_pass(500)
    assert np.mean([found == "pass" for found, _ in studies(0, 2000)]) == pytest.approx(
        planned, abs=0.04
    )
    assert np.mean([min(end, 500) for _, end in studies(0.15, 500)]) <= 0.4 * 500


def test_the_bounds_agree_with_the_decision():
    differences = np.resize([0.0] * 18 + [1, -1], 500)
    low, high = bounds(differences)
    assert -0.05 < low < 0 < high
    assert decide(differences, 0.05)[0] == "pass"
    assert decide(differences, -low - 0.001)[0] is None


@pytest.mark.lengthy
def test_the_plan_knows_the_design_the_load_the_shard_and_the_cards(cli, smol, tmp_path):
    def plan(*args):
        rows = (
            {
                "instance_id": f"t{n}",
                "repo": "r",
                "problem_statement": "x",
                "image": "i",
                "eval_script": "true",
                "log_parser": "pytest",
                "FAIL_TO_PASS": ["t"],
            }
            for n in range(500)
        )
        (tmp_path / "tasks.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return cli("run", "quality", "--tasks", "tasks.jsonl", "--dry-run", *args)

    def hours(*args):
        return plan(*args, "--json").json["hours"]

    rotated = ("--set", "protocol.design=rotated")
    assert hours(*rotated, "--concurrency", 16) < hours(*rotated) / 2
    assert hours("--shard", "1/4") == pytest.approx(hours() / 4, rel=0.05)
    assert hours("--devices", "0,1") == pytest.approx(hours() / 2)
    assert hours("--devices", "0,1,2,3,4,5,6,7") > hours() / 7  # the timed tasks make two rounds
    assert hours("--limit", 25) == pytest.approx(hours() / 20, rel=0.05)
    assert hours("--card", "h100") < hours("--card", "h100", *rotated) / 4
    assert hours("--max-calls", 32) < hours("--max-calls", 64) < hours()
    by_loss = {plan("--loss", loss, "--json").json["power"]["sentence"] for loss in (3, 10, 20)}
    assert len(by_loss) == 3
    text = plan("--loss", 1, *rotated).out
    assert text.startswith("This takes about")
    assert "500 tasks are too few" in text
    assert "t499" not in text
