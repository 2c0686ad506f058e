"""Bundling a run, and repeating it."""

import json
import shutil
import zipfile
from pathlib import Path

import pytest
from billing import claude_log, saved
from helpers import ROOT, write_recordings

import rig
from rig.record.bundles import folder_of
from rig.record.load import read_record
from rig.record.sharing.redactor import Redactor
from rig.report.exports.files import table_files

KEY = "sk-proj-0123456789abcdefghij"
MINE = (
    "def short(history):\n    open('ran', 'w').close()\n    return history[:2] + history[2:][-4:]\n"
)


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
        scrubbed = Redactor({}, []).value(text)
        assert "hush" not in scrubbed and KEY not in scrubbed and "seen" in scrubbed
    assert json.loads(Redactor({}, []).value(once)).keys() == {"content"}


def test_a_repeat_compares_the_recordings_that_cleaning_left_alone(cli, tiny):
    write_recordings("logs", 3, turns=6)
    first = min(Path("logs").iterdir())
    first.write_text(first.read_text().replace("Be brief.", f"Be brief. {KEY}"))
    cli("predict", "logs", "--model", tiny, "--policy", "mask-2", "--out", "run")
    assert "changed the text of 1 conversation," in cli("bundle", "run").err
    repeated = cli("repeat", "run.zip", "--model", tiny)
    assert repeated.status == 0
    assert repeated.out.startswith("Every count is the same")
    assert "in the 2 of 3 conversations that could be compared" in repeated.out
    other = cli("repeat", "run.zip", "--model", tiny, "--out", "b", "--set", "engine.block_size=64")
    assert other.status == 3


def test_own_tasks_and_an_own_policy_are_repeated_in_an_empty_folder(cli, study, tiny, monkeypatch):
    shutil.copytree(ROOT / "tasks/corrected", "my-tasks")
    Path("mine.py").write_text(MINE)
    own = ("--tasks", "my-tasks", "--set", "tasks.ids=[]", "--policy", "mine.py:short")
    assert cli("run", study, "--max-calls", 4, *own, "--out", "run").status == 0
    assert "It holds your own tasks" in cli("bundle", "run", "--out", "empty/run.zip").err
    bare = cli("bundle", "run", "--no-text", "--out", "empty/bare.zip")
    assert "It lacks your own tasks" in bare.err
    shutil.rmtree("my-tasks")
    shutil.rmtree("run")
    Path("mine.py").unlink()
    monkeypatch.chdir("empty")

    repeated = cli("repeat", "run.zip", "--model", tiny, "--yes", "--json")
    assert (repeated.status, repeated.json["same_counts"]) == (0, True)
    refused = cli("repeat", "bare.zip", "--model", tiny, "--yes", "--out", "b")
    assert (refused.status, "--tasks" in refused.err) == (2, True)


def test_a_repeat_of_a_sweep_compares_every_load(cli, tiny):
    write_recordings("logs", 2, turns=6)
    cli("predict", "logs", "--model", tiny, "--policy", "mask-2", "--rho", "0/1", "--out", "run")
    cli("bundle", "run")
    found = cli("repeat", "run.zip", "--model", tiny, "--json").json
    hits = {
        row["load"]: row["now"]
        for row in found["figures"]
        if (row["arm"], row["figure"]) == ("eager", "cached_tokens")
    }
    assert found["same_counts"]
    assert hits["ρ = 0"] < hits["ρ = 1"]


def test_a_repeat_fails_on_any_count_that_had_to_match(cli, tiny):
    folder = Path(write_recordings("logs", 3, turns=6))
    first = min(folder.glob("*.json"))
    first.write_text(first.read_text().replace('"content": "', f'"content": "{KEY} ', 1))
    sweep = ("--concurrency", "1/2", "--blocks", 500)
    cli("predict", folder, "--model", tiny, "--policy", "mask-2", *sweep, "--out", "run")
    assert "changed the text of 1 conversation" in cli("bundle", "run").err
    repeat = ("repeat", "run.zip", "--model", tiny)
    assert cli(*repeat, "--out", "same").status == 0
    assert cli(*repeat, "--max-calls", 3, "--out", "shorter").status == 3
    one_arm = cli(*repeat, "--set", "arms=[eager]", "--out", "one")
    assert one_arm.status == 3
    assert "mask-2 at 1 agent, attempts: 2, missing now" in one_arm.out


def test_counts_that_cleaning_may_have_changed_neither_pass_nor_fail(cli, tiny):
    folder = Path(write_recordings("logs", 3, turns=6))
    first = min(folder.glob("*.json"))
    first.write_text(first.read_text().replace('"content": "', f'"content": "{KEY} ', 1))
    cli("predict", folder, "--model", tiny, "--concurrency", 2, "--out", "run")
    cli("bundle", "run")
    other_cache = cli("repeat", "run.zip", "--model", tiny, "--set", "engine.block_size=512")
    assert other_cache.status == 2
    assert "cannot be compared" in other_cache.out


def test_a_repeat_keeps_what_the_logs_own_compactions_cost(cli):
    before = claude_log([{"grow": 9000}] * 14)
    boundary = {"type": "system", "subtype": "compact_boundary", "uuid": "cut", "parentUuid": None}
    after = claude_log([{"grow": 9000}] * 14, name="b")
    after[0] |= {"parentUuid": "cut", "isCompactSummary": True}
    after[0]["message"]["content"] = "What was done so far. " * 90
    saved(Path("logs"), [*before, boundary, *after])
    found = cli("predict", "logs", "--policy", "summary:trigger=30000", "--out", "run", "--json")
    assert found.json["compaction"]["seen"] == 1
    cli("bundle", "run")
    assert cli("repeat", "run.zip", "--out", "again").status == 0
    assert rig.load("again").summary["compaction"] == found.json["compaction"]
