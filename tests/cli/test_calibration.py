"""Calibrating, and predicting with a profile."""

import json
import runpy
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
from helpers import ROOT, lines, write_recordings

from rig.record.load import read_record
from rig.results.fit import fit_profile


def seconds(prompt, cached, output):
    return 0.01 + (prompt - cached) / 1000 + (output - 1) * (0.02 + 1e-6 * (prompt + output / 2))


@pytest.fixture
def profile(cli, recordings, tmp_path):
    """Fitted to calls whose times follow a known law, on a card that draws 200 W over its 50."""
    assert cli("predict", *recordings, "--policy", "mask-3", "--out", "known").status == 0
    record = read_record(Path("known"))
    for block in record.blocks:
        block.idle_w = 50
    for attempt in record.attempts:
        calls = record.calls[attempt.attempt_id]
        for c in calls:
            c.start_s, c.end_s = 0, seconds(c.prompt_tokens, c.cached_tokens, c.output_tokens)
        attempt.net_energy_j = 200 * sum(call.end_s for call in calls)
    Path("profile.json").write_text(fit_profile(record).model_dump_json())
    return "--profile", tmp_path / "profile.json"


def test_a_known_law_is_recovered_on_other_trajectories(cli, tiny, profile):
    others = (write_recordings("others", 5, turns=6, seed=1, words=40), "--model", tiny)
    ran = cli("predict", *others, "--policy", "mask-2", *profile, "--out", "run", "--json")
    calls = [call for call in lines("run/calls.jsonl") if call["arm"] == "mask-2"]
    truth = (
        sum(seconds(c["prompt_tokens"], c["cached_tokens"], c["output_tokens"]) for c in calls) / 5
    )
    arm, (contrast,) = ran.arms["mask-2"], ran.json["contrasts"]
    assert arm["model_s"] == pytest.approx(truth, rel=0.001)
    assert (arm["net_energy_j"], arm["energy_j"]) == pytest.approx(
        (200 * truth, 250 * truth), rel=0.02
    )
    assert arm["model_s_ci"][0] <= arm["model_s"] <= arm["model_s_ci"][1]
    assert (ran.json["source"], ran.json["warnings"]) == ("predicted", [])
    # Shorter prompts also decode a little faster, so time breaks even a little later than tokens.
    assert contrast["rho_star"] < contrast["time_rho_star"] < contrast["rho_star"] + 0.1
    assert contrast["energy_rho_star"] == pytest.approx(contrast["time_rho_star"], abs=0.05)


def test_it_warns_outside_what_was_measured(cli, tiny, profile):
    longer = (write_recordings("longer", 4, turns=30), "--model", tiny, *profile, "--json")
    assert "outside the profile's measured range" in cli("predict", *longer).err
    crowded = cli("predict", *longer, "--concurrency", 2)
    assert crowded.arms["eager"]["model_s"] is None
    assert "one request at a time" in crowded.err


def test_a_policy_is_told_the_measured_price_of_a_hit(cli, recordings, profile):
    Path("mine.py").write_text(
        "def told(history):\n"
        "    print(history.cache.estimate(history).price.read_ratio)\n    return history"
    )
    told = cli("predict", *recordings, "--policy", "mine.py:told", *profile).err.split()[0]
    assert float(told) == pytest.approx(129e-6 / (1e-3 + 129e-6), rel=0.01)


def test_a_dry_run_says_how_long_the_night_takes(cli, study, profile):
    def hours(*more):
        return cli("run", study, "--dry-run", *profile, "--json", *more).json["predicted_hours"]

    assert hours("--set", "protocol.repeats=10") == pytest.approx(10 * hours())
    assert 2 * 26 * 100 * 0.02 < 3600 * hours() < hours("--rho", 0) * 3600
    assert not Path("runs").exists()


def test_a_profile_never_replaces_what_was_measured(cli, study, profile):
    measured = cli("run", study, "--out", "run", "--json").json
    profiled = cli("report", "run", *profile, "--json").json
    assert profiled["arms"] == measured["arms"]
    assert (
        measured["contrasts"][0]["time_verdict"]
        == "unknown"
        != profiled["contrasts"][0]["time_verdict"]
    )


@pytest.mark.lengthy
def test_calibrating_stays_within_the_context(cli, study):
    options = ("--study", study, "--minutes", 0.05, "--set", "engine.max_context=700")
    profile = cli("calibrate", *options, "--json").json
    assert profile["calls"] >= 36
    assert 100 < profile["largest"]["prompt_tokens"] < 700
    assert profile["seconds"]["attempt_error"] > 0
    assert profile["net_joules"] is None
    # The study takes its replies in one pass, which would leave decoding out of the profile.
    manifest = json.loads(Path("runs/calibration/manifest.json").read_text())
    assert manifest["study"]["engine"]["one_pass_replies"] is False
    assert "left out of the fit" in cli("calibrate", *options).out
    assert (
        cli("run", study, "--dry-run", "--profile", "runs/calibration", "--json").json[
            "predicted_hours"
        ]
        > 0
    )


def test_a_file_that_is_no_profile_is_named(cli, recordings):
    for text in ("{", "{}"):
        Path("p.json").write_text(text)
        ran = cli("predict", *recordings, "--profile", "p.json")
        assert (ran.status, "p.json" in ran.err) == (2, True)


@pytest.mark.parametrize(("joules", "status"), [(10, 0), (None, 1)])
def test_the_check_of_a_profile_leaves_out_no_unknown(joules, status):
    judge = runpy.run_path(str(ROOT / "analysis/benchmarks/bench_profile.py"))["judge"]
    replayed = pd.DataFrame({"arm": "eager", "task": ["a", "b"], "j": [10, joules]})
    arms = pd.DataFrame({"j": [10]}, index=["eager"])
    prediction = SimpleNamespace(attempts=replayed, arms=arms, summary={"warnings": []})
    assert judge(prediction, replayed, "j", 0.05) == status
