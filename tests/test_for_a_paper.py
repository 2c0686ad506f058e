"""The recommendation, the exports, and bundles."""

import csv
import json
import shutil
import zipfile
from pathlib import Path

import pytest
from helpers import ROOT, conversation, write_recordings
from made_up_run import write_made_up_run

import rig
from rig.record.bundles import folder_of
from rig.record.scrub import Scrubber
from rig.record.whole import read_record
from rig.report.export import table_files

KEY = "sk-proj-0123456789abcdefghij"
MINE = (
    "def short(history):\n    open('ran', 'w').close()\n    return history[:2] + history[2:][-4:]\n"
)


def answer(folder, tiny, *policies, **settings):
    results = rig.predict(folder, policies=policies, settings={"model": tiny, **settings})
    return results.summary["recommendation"], results.arms


def test_the_answer_names_the_winner_the_figure_the_saving_and_the_load(tmp_path, tiny):
    folder = write_recordings(tmp_path / "long", 6, turns=45, words=100)
    policies = ("mask-5", "thrifty", "hindsight")
    found, arms = answer(folder, tiny, *policies, prices="cached")
    assert (found["arm"], found["by"], arms.cost.idxmin()) == ("thrifty", "cost", "hindsight")
    saving = 1 - arms.cost["thrifty"] / arms.cost["eager"]
    for part in (
        f"{saving:.1%} of the bill",
        "95% interval",
        "input-token equivalents",
        "one agent",
    ):
        assert part in found["sentence"]
    found, _ = answer(folder, tiny, *policies)
    assert (found["arm"], found["by"]) == ("eager", "uncached_tokens")
    assert "no policy clearly beats it" in found["sentence"]
    assert answer(folder, tiny, "eager")[0]["arm"] is None


def test_an_arm_that_is_cheap_because_it_forgets_is_not_recommended(tmp_path, tiny):
    turns = [("ls", 0, "word " * 300 + "port 48213 " + "word " * 300)] * 3 + [
        ("nc 48213", 0, "")
    ] * 2
    (tmp_path / "t.json").write_text(json.dumps(conversation(turns)[0]))
    found, arms = answer(tmp_path / "t.json", tiny, "trim:head=9,tail=9")
    assert (found["arm"], arms.uncached_tokens.idxmin()) == ("eager", "trim:head=9,tail=9")
    assert "keeps just 0.0% of the facts" in found["sentence"]


def test_a_live_run_is_judged_on_joules_and_a_loss_of_quality_rules_an_arm_out(tmp_path):
    def run(name, resolves):
        results = rig.load(write_made_up_run(tmp_path / name, 90, resolves=resolves))
        return results.summary["recommendation"], results.arms.net_energy_j

    found, joules = run("equal", lambda arm, task: task % 3 == 0)
    assert found["by"] == "net_energy_j"
    worst = joules.idxmax()
    against = rig.load(tmp_path / "equal", baseline=worst).summary["recommendation"]
    assert against["arm"] == joules.idxmin() and "quality is within 5 points" in against["sentence"]
    run("worse", lambda arm, task: task % 3 == 0 and arm == worst)
    against = rig.load(tmp_path / "worse", baseline=worst).summary["recommendation"]
    assert against["arm"] == worst and "does worse on the tasks" in against["sentence"]


def test_the_terminal_answers_first(cli, recordings):
    text = cli("predict", *recordings, "--policy", "mask-2", "--prices", "cached").out
    order = ["mask-2 against eager", "This is predicted", "but the last 2", "x baseline", "ρ* is"]
    places = [text.index(part) for part in [*order, "Prompt tokens  "]]
    assert places == sorted(places)


def test_exports_have_intervals_the_baseline_latex_and_methods(tmp_path, monkeypatch):
    monkeypatch.setattr("rig.report.export.draw", lambda *_: [])
    name = r"a_b&\input{x}%"
    results = rig.load(write_made_up_run(tmp_path / "run", 36, arms=("eager", name)))
    results.export(out := tmp_path / "out")
    low, high = results.summary["contrasts"][0]["delta_net_energy_j_ci"]
    latex = (out / "differences.tex").read_text()
    assert f"({low:+.1f} to {high:+.1f})" in latex
    assert r"a\_b\&\textbackslash{}input\{x\}\% & 36 &" in latex and "Baseline: eager" in latex
    assert latex.isascii() and (out / "table.tex").read_text().isascii()
    assert "72 attempts at 36 tasks under 2 arms" in (out / "methods.md").read_text()
    with (out / "contrasts.csv").open(encoding="utf-8-sig") as file:
        assert next(csv.DictReader(file))["baseline"] == "eager"


@pytest.fixture
def published(cli, tmp_path, tiny, monkeypatch):
    """A prediction made in a home folder, with a policy from a file and a key in its text."""
    monkeypatch.setenv("HOME", str(home := tmp_path / "someone"))
    monkeypatch.setenv("MY_TOKEN", "of-no-known-shape")
    home.mkdir()
    folder = write_recordings(home / "recordings", 5, turns=6)
    (home / "mine.py").write_text(MINE)
    shutil.copy(ROOT / "configs/chatml.jinja", home / "own.jinja")
    arms = ("--policy", f"{home}/mine.py:short", "--policy", "mask-2", "--prices", "cached")

    def make(text=""):
        for file in folder.iterdir():
            file.write_text(file.read_text().replace("Be brief.", f"Be brief. {text}"))
        model = ("--model", tiny, "--chat-template", home / "own.jinja")
        summary = cli("predict", folder, *model, *arms, "--out", "run", "--json").json
        Path("ran").unlink()
        return summary

    return make


def numbers(summary):
    rows = summary["arms"] + summary["contrasts"]
    return [{k: v for k, v in row.items() if k not in ("name", "policy")} for row in rows]


@pytest.mark.parametrize("flags", [(), ("--no-text",)])
def test_a_bundle_gives_the_same_tables_and_holds_nothing_private(cli, published, tmp_path, flags):
    private = [KEY, "of-no-known-shape", "/home/another", f"{tmp_path}/someone/x"]
    before = published(" ".join(private))
    assert cli("bundle", "run", *flags).status == 0
    shutil.rmtree("run"), shutil.rmtree("someone")
    with zipfile.ZipFile("run.zip") as bundle:
        everything = "".join(name + bundle.read(name).decode() for name in bundle.namelist())
        stored = bundle.read("tables/differences.tex").decode()
    assert not [text for text in [*private, "someone", '"host"'] if text in everything]
    assert (MINE in everything, "Fix bug" in everything) == (True, not flags)
    assert numbers(cli("report", "run.zip", "--html", "page.html", "--json").json) == numbers(
        before
    )
    again = table_files(rig.load("run.zip").summary, read_record(folder_of(Path("run.zip"))))
    assert again["differences.tex"] == stored
    assert not Path("ran").exists()


def test_repeating_says_what_it_runs_and_compares(cli, published, tiny):
    published()
    cli("bundle", "run"), cli("bundle", "run", "--no-text", "--out", "bare.zip")
    refused = cli("repeat", "run.zip", "--model", tiny)
    assert refused.status == 2 and "will run" in refused.err and "mine.py:short" in refused.err
    assert not Path("ran").exists()
    same = ("--model", tiny, "--yes", "--json")
    assert cli("repeat", "run.zip", *same).json["same_counts"] and Path("ran").exists()
    assert "--inputs" in cli("repeat", "bare.zip", *same, "--out", "b").err
    found = cli("repeat", "bare.zip", *same, "--out", "b", "--inputs", "someone/recordings").json
    assert found["same_counts"] and found["same_inputs"]
    other = cli("repeat", "run.zip", *same, "--out", "c", "--set", "engine.block_size=64")
    assert (other.status, json.loads(other.out)["same_counts"]) == (3, False)


def test_a_scripted_run_is_repeated_from_its_bundle(cli, study, tiny):
    cli(
        "run",
        study,
        "--max-calls",
        4,
        "--tasks",
        ROOT / "tasks/corrected",
        "--set",
        "tasks.ids=[]",
        "--out",
        "run",
    )
    assert cli("bundle", "run").status == 0
    found = cli("repeat", "run.zip", "--model", tiny, "--yes", "--json").json
    assert found["same_counts"] and found["same_inputs"]
    assert {each["figure"] for each in found["figures"]} >= {"cached_tokens", "wall_s"}


@pytest.mark.parametrize("name", ["predicted", "scripted"])
def test_a_folder_of_the_first_release_is_bundled(cli, name):
    folder = ROOT / "tests/released/1" / name
    assert cli("bundle", folder, "--out", "old.zip").status == 0
    assert numbers(rig.load("old.zip").summary) == numbers(rig.load(folder).summary)


def test_what_is_no_bundle_is_refused_and_no_other_file_is_overwritten(cli):
    Path("notes.zip").write_text("mine")
    assert "whole bundle" in cli("report", "notes.zip").err
    assert cli("bundle", ROOT / "tests/released/1/scripted", "--out", "notes.zip").status == 2
    assert Path("notes.zip").read_text() == "mine"


def test_one_of_a_thing_is_in_the_singular(cli, tiny, tmp_path):
    folder = write_recordings(tmp_path / "one", 1, turns=1)
    text = cli("predict", folder, "--model", tiny, "--max-context", 50).out
    assert "1 trajectory without its tool definitions" in text and "of 1 attempt of" in text
    assert "day 1 results.json" in cli("predict", "day 1 results.json").err


@pytest.mark.parametrize(
    "private",
    [
        KEY,
        "/home/hush",
        "redis://:hush@db",
        "-----BEGIN RSA PRIVATE KEY-----\nProc-Type: 4\n\n" + "hushMIIEow7BAAKC" * 4,
    ],
)
def test_what_is_private_goes_from_text_inside_json_too(private):
    once = json.dumps({"content": f"seen:\n{private}"})
    for text in (once, json.dumps([once]), once[:-1]):
        scrubbed = Scrubber({}, []).value(text)
        assert "hush" not in scrubbed and KEY not in scrubbed and "seen" in scrubbed
    assert json.loads(Scrubber({}, []).value(once)).keys() == {"content"}
