"""The work that a live agent would redo, and the advice that allows for it."""

import json
import re

import numpy as np
import pytest
from billing import claude_log, saved
from helpers import ROOT, bash, conversation, write_recordings
from made_up_run import write_made_up_run

import rig
from rig.policies.spec import load_policy
from rig.results.expected import RATES, Rate, Redone
from rig.results.pairs import Pairs
from rig.results.saving import held_out
from rig.workflows.live_evidence import live_evidence

LONG = "some plain words\n" * 200


def write_logs(folder, uses_fact, count=6):
    """The first output names a port, which the agent may type ten calls later."""
    folder.mkdir()
    for n in range(count):
        turns = [("cat conf", 0, f"{LONG}port 8123\n{LONG}")]
        turns += [(f"cat part{'s' * i}", 0, LONG * (1 + n % 2)) for i in range(9)]
        turns += [("curl :8123" if uses_fact else "true", 0, "ok"), *[("true", 0, "ok")] * 4]
        messages, _ = conversation(turns)
        messages[1]["content"] += "!" * n
        (folder / f"{n}.json").write_text(json.dumps([*messages, bash("exit")]))
    return folder


@pytest.fixture
def predict(cli, tmp_path, tiny):
    def run(*args, uses_fact=True, prices="cached"):
        if not (logs := tmp_path / f"logs-{uses_fact}").exists():
            write_logs(logs, uses_fact)
        return cli("predict", logs, "--model", tiny, "--prices", prices, "--json", *args)

    return run


def test_an_agent_reads_again_what_it_lacks_and_that_stays_in_its_history(predict):
    arms = predict("--policy", "mask-3", "--policy", "mask-12", prices="flat").arms
    eager, lost, kept = arms["eager"], arms["mask-3"], arms["mask-12"]
    assert eager["expected_cost"] == eager["cost"]
    assert (eager["expected_extra_calls"], kept["expected_extra_calls"]) == (0, 0)
    assert kept["expected_cost"] == pytest.approx(kept["cost"])
    assert lost["expected_extra_calls"] == RATES["masking"].usual
    assert lost["expected_extra_calls_range"] == pytest.approx(RATES["masking"][1:])
    mean_calls = (lost["expected_cost"] - lost["cost"]) / (lost["cost"] / lost["calls"])
    assert mean_calls > lost["expected_extra_calls"] + 0.5


def test_what_offload_saved_costs_a_read_and_is_then_shown_whole(predict):
    arms = predict("--policy", "offload:preview=100", "--policy", "trim:head=100,tail=0").arms
    added = [arm["expected_cost"] - arm["cost"] for arm in list(arms.values())[1:]]
    assert added[0] > 3 * added[1] > 0


def test_a_summary_costs_what_real_ones_do_and_dropping_turns_has_its_own_rate(tmp_path, tiny):
    turns = [(f"cat {n}", 0, f"name_{n}x\n{LONG * 2}") for n in range(40)]
    messages, _ = conversation(turns + [("use name_1x", 0, "ok")] * 2 + [("ls", 0, "ok")] * 20)
    (tmp_path / "log.json").write_text(json.dumps(messages))
    policies = ["summary:trigger=100000", "truncate:budget=2000"]
    results = rig.predict(tmp_path / "log.json", policies=policies, settings={"model": tiny})
    _, summarized, dropped = results.summary["arms"]
    assert (summarized["policy_calls"], summarized["added_wait_s"]) == (1, pytest.approx(62))
    assert summarized["expected_extra_calls"] == 2 * RATES["summarizing"].usual
    assert dropped["expected_extra_calls"] == RATES["dropping"].usual
    assert summarized["expected_uncached_tokens"] - summarized["uncached_tokens"] > 9600


def test_the_range_covers_the_model_and_the_tasks_and_is_printed(cli, tmp_path):
    for number in range(6):
        saved(tmp_path / "logs", claude_log([{}] * (130 + number), f"n{number}"), f"{number}.jsonl")
    found = cli("predict", "logs", "--policy", "lean", "--json").json["recommendation"]
    least, most = found["saving_range"]
    assert least < found["saving_ci"][0] - 0.05 and most > found["saving_ci"][1]
    assert f"range {least:.1%} to {most:.1%}" in found["answer"]


@pytest.mark.exhaustive
def test_the_rates_are_the_fit_and_hold_studies_that_were_left_out(shared, deepseek):
    from fit_redone import fit, left_out_in_turn, studies

    every = list(studies(shared / "data", deepseek[0]))
    for kind, rate in RATES.items():
        assert fit(every, kind) == pytest.approx(rate, rel=0.05, abs=0.1)
    assert sum(each.is_inside for each in left_out_in_turn(every)) >= 0.8 * len(every)


def test_reasoning_that_is_cut_must_be_written_again(predict):
    arm = list(predict("--policy", "forget:scope=reasoning,unit=turns,amount=100").arms.values())[1]
    assert arm["expected_extra_calls"] == 0
    assert arm["expected_cost"] > arm["cost"]


def test_at_the_break_even_the_saving_is_gone(predict):
    first = predict("--policy", "trim:head=100,tail=100").json
    share, policy = first["contrasts"][0]["break_even_extra_calls"], first["arms"][1]["policy"]
    seen = f"extra_calls={json.dumps({policy: [share] * 3})}"
    eager, trimmed = predict("--policy", policy, "--set", seen).json["arms"]
    assert trimmed["expected_extra_calls"] == pytest.approx(share * eager["calls"])
    assert trimmed["expected_cost"] == pytest.approx(eager["cost"])


def test_a_policy_that_hides_text_is_only_worth_a_trial(predict):
    found = predict("--policy", "trim:head=9,tail=9", uses_fact=False).json["recommendation"]
    assert (found["advice"], found["arm"]) == ("trial", "trim:head=9,tail=9")
    assert found["next"].endswith("--policy eager --policy trim:head=9,tail=9")
    assert found["saving_ci"][0] < found["saving"] < found["saving_ci"][1] <= 1


def test_one_that_hides_no_word_or_has_passed_the_gate_is_to_be_used(predict, tmp_path):
    (tmp_path / "mine.py").write_text(
        "def once(history):\n"
        "    for i in history.observations:\n"
        "        lines = dict.fromkeys(history[i]['content'].splitlines())\n"
        "        history[i]['content'] = '\\n'.join(lines)\n"
        "    return history\n"
        "def unpadded(history):\n"
        "    for i in history.observations:\n"
        "        history[i]['content'] = history[i]['content'].replace('\\t', '')\n"
        "    return history\n"
    )
    for log in write_logs(tmp_path / "logs-True", uses_fact=True).iterdir():
        log.write_text(log.read_text().replace("plain ", "plain " + "\\t " * 9))
    assert predict("--policy", "mine.py:unpadded").json["recommendation"]["advice"] == "use"
    # How often a line stands in an output can matter, as it does in a program.
    assert predict("--policy", "mine.py:once").json["recommendation"]["advice"] == "trial"
    live = ("--policy", "trim", "--set", "extra_calls={trim: [0.01, 0, 0.02]}")
    assert predict(*live, uses_fact=False).json["recommendation"]["advice"] == "trial"
    graded = predict(*live, "--set", "as_good=[trim]", uses_fact=False)
    assert graded.json["recommendation"]["advice"] == "use"


def test_two_arms_that_cost_the_same_tie(predict):
    both = ("--policy", "trim:head=9,tail=8", "--policy", "trim:head=8,tail=9")
    found = predict(*both, uses_fact=False).json["recommendation"]
    assert len(found["tied"]) == 1
    assert "ties with" in found["sentence"]


def test_a_sweep_is_answered_as_a_whole(predict):
    found = predict("--policy", "mask-3", "--rho", "0/0.3/1", uses_fact=False).json[
        "recommendation"
    ]
    assert found["arm"] == "mask-3"
    assert "at ρ = 0 and ρ = 0.3. At ρ = 1, keep eager" in found["sentence"]
    found = predict("--policy", "mask-3", "--rho", "0/1", uses_fact=False).json["recommendation"]
    assert (found["arm"], found["advice"], found["saving"]) == ("eager", "keep", None)
    assert found["sentence"].startswith("Keep eager. mask-3 clearly wins only if")


def test_a_share_of_few_facts_is_a_count(cli, tmp_path, tiny):
    logs = write_logs(tmp_path / "logs", uses_fact=True, count=1)
    assert "0 of 1" in cli("predict", logs, "--model", tiny, "--policy", "mask-3").out


def test_the_best_of_forty_equal_arms_saves_nothing_on_average():
    def rows(costs):
        same = {"repeat": 1, "source": "measured", "_rate": Rate(0, 0, 0)}
        same["_redone"] = {"cost": Redone(0, 0)}
        return [
            same
            | dict.fromkeys(["task", "repo", "original"], str(n))
            | {"cost": c, "expected_cost": c}
            for n, c in enumerate(costs)
        ]

    random, reported, naive = np.random.default_rng(0), [], []
    for _ in range(150):
        base, *arms = costs = 100 + 20 * random.standard_normal((41, 30))
        pairs = {n: Pairs(rows(base), rows(arm), "jackknife") for n, arm in enumerate(arms)}
        reported.append(held_out(pairs, "cost", "jackknife").share)
        naive.append(1 - costs[1:].mean(axis=1).min() / base.mean())
    assert abs(np.mean(reported)) < 0.012
    assert np.mean(naive) > 0.06


def test_a_policy_can_ask_the_cache_what_an_edit_would_cost(cli, tmp_path, tiny):
    """It is the manual's example."""
    manual = (ROOT / "docs/policies.md").read_text()
    (tmp_path / "mine.py").write_text(manual.split("```python\n")[2].partition("```")[0])
    logs = write_recordings(tmp_path / "logs", 3, turns=30, words=200)
    for cache in (("--block-size", 16), ("--hosted", "explicit-5m")):
        asked = ("--model", tiny, "--policy", "mine.py:when_cheap", "--policy", "mask-5", *cache)
        eager, mine, always = cli("predict", logs, *asked, "--prices", "cached", "--json").json[
            "arms"
        ]
        assert mine["prompt_tokens"] < eager["prompt_tokens"]
        assert mine["cost"] < min(always["cost"], eager["cost"])


def test_a_sweep_gives_the_break_even_that_its_table_shows(predict):
    found = predict("--policy", "mask-3", "--rho", "0/1").json
    advice = " ".join(found["recommendation"]["doubts"])
    rho = float(re.search(r"With rereading, .*? at about ρ = (0\.\d+)", advice)[1])
    around = f"{rho - 0.15:.2f}/{rho + 0.15:.2f}"
    points = predict("--policy", "mask-3", "--rho", around).json["sweep"]["points"]
    points.sort(key=lambda point: point["rho"])
    below, above = (point["contrasts"][0]["delta_expected_cost"] for point in points[:2])
    assert below < 0 < above


def test_an_arm_that_saves_at_every_load_is_advised_although_others_win_some(predict):
    arms = ("--policy", "mask-6", "--policy", "trim:head=3000,tail=3000")
    found = predict(*arms, "--rho", "0/0.1/0.97", uses_fact=False).json["recommendation"]
    assert (found["advice"], found["arm"]) == ("trial", "trim:head=3000,tail=3000")
    assert "mask-6 is better still at ρ = 0 and ρ = 0.1." in found["doubts"]


def test_the_number_of_agents_that_was_asked_for_decides(predict):
    load = ("--policy", "mask-3", "--concurrency", 6, "--blocks", 3000)
    summary = predict(*load, uses_fact=False).json
    assert [point["concurrency"] for point in summary["sweep"]["points"]] == [1, 2, 4, 6]
    advice = summary["recommendation"]
    assert advice["arm"] == "mask-3"
    assert "At 1 agent and 2 agents, keep eager" in advice["answer"]


def test_a_worse_cache_does_not_outvote_the_one_of_the_logs(cli, tmp_path):
    for name in "abcdef":
        saved(tmp_path / "logs", claude_log([{}] * 40, name), f"{name}.jsonl")
    sweep = ("--policy", "mask-3", "--rho", "0/0.1/0.2")
    advice = cli("predict", "logs", *sweep, "--json").json["recommendation"]
    assert (advice["advice"], advice["next"]) == ("keep", None)
    assert "mask-3 clearly wins only if the cache loses" in advice["answer"]


def test_copies_of_the_logs_do_not_multiply_the_facts(predict):
    def facts(*load):
        found = predict("--policy", "mask-12", *load, prices="flat").json["recommendation"]
        return re.search(r"It forgets .* of the \d+ facts?", found["sentence"])[0]

    assert facts("--concurrency", "1/7") == facts()


def test_a_pass_holds_only_for_the_code_and_the_model_that_passed(predict, tmp_path, tiny):
    code = (
        "def cut(history):\n"
        "    for i in history.observations:\n"
        "        history[i]['content'] = history[i]['content'][:900]\n"
        "    return history\n"
    )
    (tmp_path / "mine.py").write_text(code)
    policy = f"{tmp_path}/mine.py:cut"
    live = write_made_up_run(tmp_path / "live", 200, ("eager", "mask-5"), lambda *_: True)
    manifest = json.loads((live / "manifest.json").read_text())
    manifest["arms"][1]["policy"] = policy
    (live / "policies").mkdir()
    (live / "policies/mask-5.0.py").write_text(f"# A comment changes nothing.\n{code}")

    def advice(live_model):
        manifest["study"]["model"] = live_model
        (live / "manifest.json").write_text(json.dumps(manifest))
        ran = predict("--policy", policy, "--live", live, uses_fact=False)
        return ran.json["recommendation"]["advice"]

    assert advice(tiny) == "use"
    assert advice("another/model") == "trial"
    (tmp_path / "mine.py").write_text(code.replace("900", "0"))
    assert advice(tiny) == "trial"


def test_a_pass_of_a_built_in_policy_holds_only_for_its_version(tmp_path):
    arms = ("eager", "lean", "compact", "mask-5")
    live = write_made_up_run(tmp_path / "live", 200, arms, lambda *_: True)
    manifest = json.loads((live / "manifest.json").read_text())

    def passed(versions):
        manifest["arms"][1]["versions"] = versions
        (live / "manifest.json").write_text(json.dumps(manifest))
        return set(live_evidence(str(live))["as_good"])

    assert passed(load_policy("lean").versions) == {"lean", "compact", "mask-5"}
    assert passed({"lean": 1}) == {"compact", "mask-5"}
    assert passed({}) == {"compact", "mask-5"}  # An earlier release stored none.
