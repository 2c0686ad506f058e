"""A figure that may be wrong is refused, withheld or warned of."""

import json
import shutil
import threading
from pathlib import Path

import pynvml
import pytest
from fakes import FakeCard, install_cards
from helpers import ROOT, bash, counts, lines, write_recordings
from made_up_run import write_made_up_run

import rig
from rig.report.sentences import sentence

MASK = ("--policy", "mask-2")
METERED = ("--set", "meters={gpus: [GPU-a], interval_s: 0.01}", "--set", "protocol.idle_s=0.02")
LIVE = ("--set", "agent.replies=live", "--policy", "eager", "--json")


def warned(ran, words):
    return [text for text in json.loads(ran.out)["warnings"] if words in text]


@pytest.mark.parametrize(
    ("fault", "cause"), [("frozen", "stays at one value"), ("emptied", "was emptied")]
)
def test_lost_hits_are_sized_and_explained(replay, fake, fault, cause):
    calm = replay(*MASK, "--out", "calm")
    assert (calm.json["warnings"], calm.arms["eager"]["achieved_rho"]) == ([], 1)
    hit = fake.hit
    if fault == "frozen":
        fake.hit = lambda *request: min(hit(*request), 96)
    else:
        fake.before = lambda body: fake.cache.clear() if 700 < len(body["prompt"]) < 900 else None
    ran = replay(*MASK)
    lost = round(6 * (calm.arms["eager"]["cached_tokens"] - ran.arms["eager"]["cached_tokens"]))
    (warning,) = warned(ran, "attempts of eager")
    assert f"{lost:,} fewer tokens" in warning and cause in warning
    share = ran.arms["eager"]["cached_tokens"] / calm.arms["eager"]["cached_tokens"]
    assert ran.arms["eager"]["achieved_rho"] == pytest.approx(share)


def test_a_live_models_hits_are_checked_too(on_fake, fake, bubblewrap):
    fake.replies = [bash("seq 300", call_id=str(i)) for i in range(8)]
    assert not warned(on_fake(*LIVE, "--max-calls", 4, "--out", "calm"), "fewer tokens")
    hit = fake.hit
    fake.hit = lambda *request: min(hit(*request), 20)
    assert warned(on_fake(*LIVE, "--max-calls", 4), "fewer tokens")


@pytest.mark.parametrize("surplus", [lambda p: p + 1, lambda p: p - 1, lambda p: -1, lambda p: "7"])
def test_an_impossible_count_is_invalid(replay, fake, surplus):
    calm, hit = replay(*MASK, "--out", "calm").json, fake.hit
    fake.requests.clear()
    fake.hit = lambda p, *rest: surplus(len(p)) if len(fake.requests) == 8 else hit(p, *rest)
    summary = replay(*MASK).json
    assert (counts(summary), len(summary["invalid"])) == (counts(calm), 1)


def test_data_parallel_ranks_are_refused(replay, fake):
    fake.counters.update({f'prompt_tokens_total{{engine="{i}"}}': 1 for i in (0, 1)})
    ran = replay()
    assert (ran.status, "2 data-parallel ranks" in ran.err) == (2, True)


def test_a_change_of_batch_size_or_speculation_is_a_different_set_up(replay, fake):
    fake.config = {"scheduler_config": {"max_num_batched_tokens": 2048}}
    assert replay("--policy", "eager").status == 0
    fake.config = {"speculative_config": {"method": "mtp"}}
    refused = replay(*MASK).err
    assert "max_num_batched_tokens was 2048" in refused and "speculation was None" in refused


@pytest.mark.parametrize(
    ("load", "words"),
    [
        (("--rho", 0.3), "at ρ = 0.3"),
        (("--rho", 0), "at ρ = 0"),
        (("--concurrency", 6, "--blocks", 150), "with 6 agents at once in a cache of 150 blocks"),
    ],
)
def test_rho_star_is_the_same_at_every_load(cli, recordings, load, words):
    predict = ("predict", *recordings, *MASK, "--prices", "cached", "--json")
    (alone,), (loaded,) = (cli(*predict, *more).json["contrasts"] for more in ((), load))
    for key in ("verdict", "rho_star", "rho_star_ci", "cost_rho_star"):
        assert loaded[key] == pytest.approx(alone[key])
    assert loaded["delta_uncached_tokens"] < alone["delta_uncached_tokens"]
    assert f"{words}. Alone" in sentence(loaded) and "Alone" not in sentence(alone)


@pytest.mark.parametrize(
    ("tasks", "repeats", "gate"), [(3, 25, None), (30, 1, "fail"), (30, 4, "fail")]
)
@pytest.mark.parametrize("intervals", ["jackknife", "bootstrap"])
def test_agreement_on_few_tasks_passes_no_gate(tmp_path, tasks, repeats, gate, intervals):
    write_made_up_run(tmp_path, tasks, ["eager", "mask-5"], lambda arm, task: True)
    once = lines(tmp_path / "attempts.jsonl")
    text = "".join(json.dumps(a | {"repeat": i}) + "\n" for i in range(repeats) for a in once)
    (tmp_path / "attempts.jsonl").write_text(text)
    (contrast,) = rig.load(tmp_path, intervals=intervals).summary["contrasts"]
    assert (contrast["pairs"], contrast["gate"]) == (tasks * repeats, gate)
    assert contrast["delta_resolved_points_ci"][0] == pytest.approx(
        100 * (0.025 ** (1 / tasks) - 1)
    )


@pytest.mark.parametrize("fault", ["counter", "samples", "MIG"])
def test_a_doubtful_meter_is_named(replay, monkeypatch, fault):
    install_cards(monkeypatch, card := FakeCard("GPU-a", 100, counter=fault != "samples"))
    card.mig = fault == "MIG"
    if fault == "counter":
        monkeypatch.setattr(
            pynvml, "nvmlDeviceGetTotalEnergyConsumption", lambda c: c.joules() * 570
        )
    summary = replay("--policy", "eager", *METERED).json
    words = {"counter": "gives 57% of", "samples": "comes from power samples", "MIG": "MIG"}
    assert words[fault] in " ".join(summary["warnings"] + summary["notes"])
    assert (summary["arms"][0]["energy_j"] is None) == (fault == "MIG")


def test_one_unreadable_card_leaves_the_others_metered(replay, monkeypatch):
    def handle(index):
        if index == 0:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)
        return card

    install_cards(monkeypatch, None, card := FakeCard("GPU-a", 100))
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", handle)
    ran = replay("--policy", "eager", *METERED)
    assert ran.arms["eager"]["energy_j"] > 0 and warned(ran, "GPU 0 cannot be read")


def test_idle_power_is_read_once_the_card_has_cooled(replay, fake, monkeypatch):
    install_cards(monkeypatch, card := FakeCard("GPU-a", 30))

    def warm(_):
        if len(fake.requests) == 4:  # the warm-up
            card.draw(200)
            threading.Timer(0.3, card.draw, [30]).start()

    fake.before = warm
    replay("--policy", "eager", *METERED, "--set", "protocol.idle_s=1")
    assert lines("run/blocks.jsonl")[0]["idle_w"] == pytest.approx(30, abs=1)


def test_a_crowd_with_an_overflow_gives_no_difference_in_energy(replay, fake, monkeypatch):
    install_cards(monkeypatch, FakeCard("GPU-a", 100))
    replay("--policy", "eager", "--out", "calm")
    fake.max_context = max(call["prompt_tokens"] for call in lines("calm/calls.jsonl")) - 1
    ran = replay(*MASK, *METERED, "--concurrency", 2)
    (contrast,) = ran.json["contrasts"]
    assert (contrast["pairs"], contrast["delta_energy_j"]) == (5, None)
    assert warned(ran, "share one reading")


def test_a_recording_is_known_by_its_content(cli, tiny):
    for seed, folder in enumerate("xy"):
        write_recordings(folder, 1, turns=4 + 6 * seed, seed=seed)
        Path(folder, f"{seed}-0.json").rename(f"{folder}/chat.json")
    options = ("--model", tiny, "--json", "--out")
    calm = cli("predict", "x", "y", *MASK, *options, "calm").json
    cli("predict", "x", "y", "--policy", "eager", *options, "run")
    Path("x/chat.json").rename("x/renamed.json")
    assert cli("predict", "y", "x", *MASK, *options, "run").status == 0
    ours, theirs = (
        rig.load(f).attempts.set_index(["arm", "task"]).sort_index() for f in ("run", "calm")
    )
    assert ours["prompt_tokens"].equals(theirs["prompt_tokens"])
    assert cli("report", "run", "--json").json["contrasts"] == calm["contrasts"]


def test_a_full_disk_is_not_an_empty_patch(cli, study, monkeypatch):
    def full(*_, **__):
        raise OSError(28, "No space left on device")

    task = Path(shutil.copytree(ROOT / "tasks/billsplit-lost-cents", "task"))
    (task / "walkthrough.yaml").write_text("- {say: Write., run: echo x > /dev/full}")
    monkeypatch.setattr("rig.study.tasks.workspace.tempfile.TemporaryFile", full)
    ran = cli("run", study, "--tasks", task, "--policy", "eager", "--out", "run")
    assert (ran.status, "disk is full" in ran.out) == (1, True)
    assert not Path("run/grades.jsonl").exists()


@pytest.mark.parametrize("converted", [("repo",), ("repo", "patch"), ("patch",)])
def test_a_gold_patch_applies_whatever_the_line_ends(cli, study, converted):
    task = Path(shutil.copytree(ROOT / "tasks/billsplit-lost-cents", "task"))
    files = {"repo": task.glob("repo/**/*.py"), "patch": task.glob("*.patch")}
    for file in (file for part in converted for file in files[part]):
        file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))
    gold = ("--tasks", task, "--set", "agent.script=gold", "--policy", "eager", "--json")
    assert cli("run", study, *gold).arms["eager"]["resolved"] == 1


def test_tests_that_did_not_finish_are_named_and_a_long_log_is_read(cli, study):
    gold = ("run", study, "--set", "agent.script=gold", "--policy", "eager", "--json")
    assert warned(cli(*gold, "--set", "tasks.test_timeout_s=0.01"), "the tests timed out")
    task = Path(shutil.copytree(ROOT / "tasks/billsplit-lost-cents", "task"))
    text = (task / "task.yaml").read_text()
    (task / "task.yaml").write_text(text.replace("test_command: ", "test_command: seq 1500000; "))
    assert cli(*gold, "--tasks", task, "--out", "long").arms["eager"]["resolved"] == 1


def test_a_pilot_of_format_errors_is_warned_of(on_fake, fake, bubblewrap):
    fake.replies = [{"content": "ls"}] * 9
    assert warned(on_fake(*LIVE), "3 of the 3 calls of eager were format errors")


CUT = "[{**m, 'content': m['content'][:%s]} for m in h]"


def test_a_policys_globals_last_for_one_attempt(cli, recordings):
    Path("p.py").write_text(
        f"seen = []\ndef leaky(h):\n  seen.append(1)\n  return {CUT % '20 * len(seen)'}\n"
        f"def sound(h):\n  h.state[len(h)] = 1\n  return {CUT % '20 * len(h.state)'}"
    )
    ran = cli("predict", *recordings, "--policy", "p.py:leaky", "--policy", "p.py:sound", "--json")
    assert (counts(ran.json)["p.py:leaky"], ran.json["warnings"]) == (
        counts(ran.json)["p.py:sound"],
        [],
    )


def test_a_random_policy_is_warned_of(cli, recordings):
    Path("p.py").write_text(f"import random\ndef f(h): return {CUT % 'random.randint(1, 99)'}")
    assert warned(cli("predict", *recordings, "--policy", "p.py:f", "--json"), "It is random")


def test_a_policy_cannot_hide_an_engines_fault(replay, fake):
    Path("p.py").write_text(
        "def f(h):\n  try: h.ask(h[:2], 7)\n  except BaseException: pass\n  return h[:]"
    )
    faults = [("boom", 500)]
    fake.before = lambda body: body["max_tokens"] == 7 and faults and faults.pop()
    ran = replay("--policy", "p.py:f", "--max-calls", 2)
    assert (len(ran.json["invalid"]), ran.arms["p.py:f"]["calls"]) == (1, 4)
    assert ran.arms["p.py:f"]["uncached_tokens"] > 0


@pytest.mark.parametrize("second", ["The notes.", "", "<think>Still thinking"])
def test_a_summary_that_was_all_thinking_replaces_nothing(on_fake, fake, bubblewrap, second):
    fake.replies = [
        *[bash("ls")] * 2,
        bash("seq 300"),
        {"reasoning": "Hm."},
        {"content": second},
        bash("ls"),
    ]
    fake.finish_reason = "length"
    ran = on_fake(*LIVE, "--max-calls", 2, "--policy", "reset:trigger=1,length=9")
    *_, first, again, last = fake.requests
    assert (first["max_tokens"], again["max_tokens"]) == (9, 9 + 4096)
    kept = second != "The notes."
    assert ("299" in str(last["messages"]), bool(warned(ran, "gave no text"))) == (kept, kept)
