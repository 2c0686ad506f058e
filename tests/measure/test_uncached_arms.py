"""Arms that run without prefix caching, beside arms that run with it."""

from pathlib import Path

import pytest
from helpers import lines
from real_vllm import attached, launched

from rig.measure.engines.base import Refused
from rig.measure.engines.kinds.vllm import VllmEngine

ARMS = (
    "--set",
    "arms=[eager, mask-2, {name: eager-off, policy: eager, prefix_caching: false},"
    " {name: mask-off, policy: mask-2, prefix_caching: false}]",
    "--max-calls",
    5,
)


def check_comparisons(ran, how):
    summary, arms = ran.json, ran.arms
    assert [arm["cached_tokens"] > 0 for arm in summary["arms"]] == [True, True, False, False]
    assert arms["eager-off"]["uncached_tokens"] == arms["eager"]["prompt_tokens"]
    assert [each["name"] for each in summary["contrasts"]] == ["mask-2"]
    policy, eager, mask = summary["caching"]
    assert [(each["name"], each["baseline"]) for each in (policy, eager, mask)] == [
        *(("mask-off", "eager-off"), ("eager", "eager-off"), ("mask-2", "mask-off"))
    ]
    assert policy["delta_uncached_tokens"] == summary["contrasts"][0]["delta_prompt_tokens"] < 0
    assert eager["delta_uncached_tokens"] == pytest.approx(-arms["eager"]["cached_tokens"])
    assert (summary["noise_floor"], summary["invalid"], summary["warnings"]) == ([], [], [])
    assert any(how in note for note in summary["notes"])


def test_an_attached_server_gets_a_fresh_salt_for_each_call(cli, on_fake):
    check_comparisons(on_fake(*ARMS, "--json"), "a fresh cache_salt")
    text = cli("report", "run", "--details").out
    assert "Prefix caching off in both: mask-off, against eager-off, sends" in text
    assert "Prefix caching on against off: eager, against eager-off, sends as many" in text
    assert "Prefix caching on against off: mask-2" in Path("run/report.html").read_text()
    turned = cli("report", "run", "--baseline", "eager-off", "--json").json
    assert [each["name"] for each in turned["contrasts"]] == ["mask-off"]
    causes = cli("explain", "run", "--json").arms["eager-off"]["causes"]
    assert causes[0]["cause"] == "prefix caching is off"


def test_a_restart_that_fails_once_costs_no_attempt(on_fake, fake, monkeypatch):
    """The fake stands for a launched server, which is told its caching when it starts."""
    start, starts = VllmEngine.start, []

    def launch(engine):
        starts.append(engine.uncached)
        if len(starts) == 2:
            raise Refused("not yet")
        fake.caching = not engine.uncached
        return start(engine)

    monkeypatch.setattr(VllmEngine, "start", launch)
    monkeypatch.setattr(VllmEngine, "restarts_to_switch", True)
    arms = "arms=[eager, {name: uncached, policy: eager, prefix_caching: false}]"
    twice = ("--set", "protocol={repeats: 2, max_tries: 1}", "--max-calls", 2)
    summary = on_fake("--set", arms, *twice, "--json").json
    assert [arm["cached_tokens"] > 0 for arm in summary["arms"]] == [True, False]
    assert (starts, summary["valid_attempts"]) == ([False, True, True, False], 4)


def test_the_embedded_engine(cli, study):
    check_comparisons(cli("run", study, *ARMS, "--json"), "kept nothing")


def test_a_prediction(cli, recordings):
    check_comparisons(cli("predict", *recordings, *ARMS, "--json"), "kept nothing")


@pytest.mark.parametrize("sweep", [("--rho", "0.5/1"), ("--concurrency", "1/2")])
def test_a_sweep_changes_one_thing_at_a_time(cli, recordings, sweep):
    found = cli("predict", *recordings, *ARMS, *sweep, "--out", "run", "--json").json["sweep"]
    assert [each["name"] for each in found["findings"]] == ["mask-2"]
    assert [len(point["arms"]) for point in found["points"]] == [4, 4]
    turned = cli("report", "run", "--baseline", "eager-off", "--json").json["sweep"]
    assert [each["name"] for each in turned["findings"]] == ["mask-off"]


def test_an_arm_cannot_change_its_caching_in_a_folder(on_fake):
    assert on_fake("--set", "arms=[eager]", "--max-calls", 1).status == 0
    ran = on_fake("--set", "arms=[{policy: eager, prefix_caching: false}]", "--max-calls", 1)
    assert (ran.status, "code or settings changed" in ran.err) == (2, True)


def test_a_server_that_ignores_salts_is_refused(on_fake, fake):
    fake.honours_salt = False
    ran = on_fake(*ARMS)
    assert (ran.status, "so eager-off cannot run without prefix" in ran.err) == (2, True)


def test_an_arm_cannot_turn_caching_on(on_fake):
    arms = "arms=[{policy: eager, prefix_caching: true}]"
    assert "can only turn" in on_fake("--set", arms, "--set", "engine.prefix_caching=false").err


@pytest.mark.slow
def test_the_real_vllm_attached(cli, study, tiny_vllm):
    ran = cli("run", study, *ARMS, *attached(tiny_vllm), "--json")
    check_comparisons(ran, "a fresh cache_salt")


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_real_vllm_is_started_anew(cli, study, vllm_program):
    ran = cli("run", study, *ARMS, *launched(vllm_program), "--out", "run", "--json")
    check_comparisons(ran, "--no-enable-prefix-caching")
    told = {s["start"]: s["details"]["cache"] for s in lines("run/starts.jsonl")}
    caching = [told[block["start"]]["enable_prefix_caching"] for block in lines("run/blocks.jsonl")]
    assert (len(told), caching) == (2, ["True", "True", "False", "False"])
