import json
from pathlib import Path

import pytest
from helpers import lines

from rig.core.errors import RigError
from rig.core.hub import download
from rig.measure.loop.attempts import charge_search
from rig.record.schema import Preload
from rig.study.preload.blocks import definitions_in

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


def test_blocks_are_functions_classes_and_methods_outside_tests(tmp_path):
    (tmp_path / "a.py").write_text("x = 1\n\f\nclass A:\n  def m(self):\n    def inner(): 1\n")
    (tmp_path / "old.py").write_text("print 'python 2'")
    (tmp_path / "test_a.py").write_text("def test(): 1")
    blocks, unparsed = definitions_in(tmp_path, max_chars=14)
    assert [(b.line, b.code) for b in blocks] == [(3, "class A:\n  def"), (4, "  def m(self):")]
    assert unparsed == 1


@pytest.mark.exhaustive
def test_preloaded_arms_start_with_the_same_nearest_code(cli, study, minutes):
    try:
        download(ENCODER, None)
    except RigError:
        pytest.skip(f"{ENCODER} cannot be downloaded")
    arms = "arms=[eager, {name: mini, policy: eager, preload: false}, compact]"
    options = ("--set", f"preload={{encoder: {ENCODER}, blocks: 3}}", "--set", arms)
    options += ("--set", "tasks.ids=[roombook-touching-slots]")
    prepared = cli("prepare", study, *options, "--json").json
    ran = cli("run", study, *options, "--out", "run", "--json")
    (preload,) = lines("run/preloads.jsonl")
    assert (preload["encoded_blocks"], preload["indexed_blocks"]) == (0, 11)
    assert prepared["preloads"] == {preload["task"]: preload["sha256"]}
    assert preload["text"].count("\n# roombook/") == 3
    assert preload["text"].split("\n")[4].startswith("def free_slots(")  # the issue names it

    assert cli("run", study, *options, "--out", "run", "--policy", "mask-5").status == 0
    eager, mini, compact, masked = attempts = lines("run/attempts.jsonl")
    assert [a["preload"] for a in (eager, compact, masked)] == [preload["sha256"]] * 3
    assert (eager["preload_s"], mini["preload_s"]) == (preload["query_s"], 0)
    tasks = [json.loads(Path("run", a["trajectory"]).read_text())["messages"][1] for a in attempts]
    assert tasks[0]["content"] == tasks[1]["content"] + preload["text"] == tasks[3]["content"]
    wall_s = eager["end_s"] - eager["start_s"] + preload["query_s"]
    assert ran.arms["eager"]["wall_s"] == pytest.approx(wall_s)
    assert (ran.json["index_s"], ran.json["noise_floor"]) == (preload["build_s"], [])
    assert ran.arms["compact"]["peak_prompt_tokens"] < ran.arms["mini"]["peak_prompt_tokens"]


@pytest.mark.parametrize(("query_net_j", "charged"), [(3, (108, 63)), (None, (None, None))])
def test_the_querys_energy_is_charged(query_net_j, charged):
    preload = Preload.model_construct(sha256="", query_s=0.25, query_net_j=query_net_j)
    line = charge_search(100, 60, preload, idle_w=20)
    assert (line["energy_j"], line["net_energy_j"]) == charged
