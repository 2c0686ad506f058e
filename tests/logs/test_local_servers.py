"""A local server's counts are read as it means them, and its models cost nothing."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from random import Random

import pytest
from billing import claude_log, saved

import rig
from rig.core.errors import BadInput
from rig.core.messages import Usage
from rig.core.overlap import counts_cached_twice
from rig.logs.builder import time_of
from rig.logs.load import EVERY_CALL, load_recordings
from rig.logs.sources import SUFFIXES
from rig.losses.evidence import CallEvidence
from rig.losses.from_requests import logged_call
from rig.losses.judge import judge
from rig.losses.waiting import waits
from rig.wire import ANTHROPIC, CHAT
from rig.wire.anthropic import model_of
from rig.wire.providers import as_served, billed_model, block_of

OPEN_MODEL = "qwen3-coder-30b"
CASES = (
    *("cline-sessions", "coarse-blocks", "doubled-input", "local-price", "proxy-energy"),
    *("timings-count", "unknown-as-zero", "zero-means-unknown", "cold-starts", "one-slot"),
    *("hoisted-system", "hybrid-checkpoint", "rebuilt-system", "silent-truncation"),
    "thinking-dropped",
)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.lengthy
def test_each_shared_case_gives_its_right_value(shared, smol, case):
    env = os.environ | {"RIG": str(Path(sys.executable).with_name("rig"))}
    check = [sys.executable, "-B", shared / "cases/local" / case / "check"]
    done = subprocess.run(check, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def without_hits(model):
    lines = claude_log([{"model": model, "read": 0}] * 8)
    for line in lines[1::2]:
        usage = line["message"]["usage"]
        usage["input_tokens"] = usage.pop("cache_creation_input_tokens")
    return lines


@pytest.mark.parametrize(("model", "doubted"), [(OPEN_MODEL, True), ("claude-sonnet-4-5", False)])
def test_nothing_but_zeros_from_an_open_model_are_unknown_hits(tmp_path, model, doubted):
    summary = rig.predict(saved(tmp_path, without_hits(model)), policies=["mask-2"]).summary
    eager, masked = summary["arms"]
    assert ("hits_not_reported" in [each["kind"] for each in summary["caveats"]]) == doubted
    assert (eager["cached_tokens"] > 0) == doubted
    assert (masked["uncached_tokens"] > eager["uncached_tokens"]) == doubted


def test_one_hit_in_another_log_shows_that_the_zeros_are_misses(tmp_path):
    saved(tmp_path, without_hits(OPEN_MODEL), "a.jsonl")
    saved(tmp_path, claude_log([{"model": OPEN_MODEL}] * 2, name="b"), "b.jsonl")
    assert not load_recordings([tmp_path], 99).unreported_hits


def test_the_timings_of_llama_cpp_give_the_hits_where_the_usage_does_not():
    timings = {"cache_n": 70, "prompt_n": 30, "predicted_n": 5}
    end = {"usage": {"prompt_tokens": 100, "completion_tokens": 5}, "timings": timings}
    for response in (end, CHAT.assembled([end]), {"timings": timings}):
        usage = CHAT.usage(response)
        assert (usage.prompt_tokens, usage.cached_tokens, usage.output_tokens) == (100, 70, 5)


@pytest.mark.parametrize(("given", "prompt"), [(3000, 3000), (3, 3003)])
def test_an_input_that_is_the_sum_of_reads_and_writes_is_the_whole_prompt(given, prompt):
    counts = {"cache_read_input_tokens": 2000, "cache_creation_input_tokens": 1000}
    assert ANTHROPIC.usage({"usage": counts | {"input_tokens": given}}).prompt_tokens == prompt


@pytest.mark.parametrize(
    ("provider", "is_local"),
    [("lmstudio", True), ("llama.cpp", True), ("ollama", True), ("ollama-cloud", False)],
)
def test_a_local_model_has_no_list_price(tmp_path, provider, is_local):
    model = as_served("devstral-small-2505", provider)
    log = saved(tmp_path, claude_log([{"model": model}] * 3))
    assert (rig.predict(log, policies=["eager"]).summary["arms"][0]["cost"] is None) == is_local


def test_a_block_is_found_behind_a_first_one_of_another_size():
    assert block_of(512 + 1024 * n for n in (2, 3, 5, 6, 8)) == 1024


def test_a_change_of_model_is_seen_in_prompts_below_its_least_length(cli, tmp_path):
    lines = claude_log([{}, {}, {"model": "claude-haiku-4-5", "read": 0}])
    for line, (read, written) in zip(lines[1::2], [(0, 2000), (2000, 500), (0, 3000)], strict=True):
        counts = {"cache_read_input_tokens": read, "cache_creation_input_tokens": written}
        line["message"]["usage"] |= counts
    (cause,) = cli("explain", saved(tmp_path, lines), "--json").json["billed"]["causes"]
    assert ("model" in cause["cause"], cause["tokens"]) == (True, 2500)


def test_sibling_sub_agents_of_codex_with_equal_counts_are_no_copies(tmp_path):
    counts = {"input_tokens": 900, "cached_input_tokens": 0, "output_tokens": 9}
    info = {"last_token_usage": counts, "total_token_usage": counts}
    for name, task in (("a", "Read a."), ("b", "Read b."), ("copy", "Read b.")):
        events = [
            ("session_meta", {"id": name, "forked_from_id": "parent"}),
            ("response_item", {"type": "message", "role": "user", "content": task}),
            ("response_item", {"type": "message", "role": "assistant", "content": "Done."}),
            ("event_msg", {"type": "token_count", "info": info}),
        ]
        lines = (json.dumps({"type": kind, "payload": payload}) for kind, payload in events)
        (tmp_path / f"{name}.jsonl").write_text("\n".join(lines))
    assert len(load_recordings([tmp_path], 99).calls) == 2


@pytest.mark.parametrize("doubles", [True, False])
def test_an_input_that_holds_the_hits_is_known_by_the_next_calls(tmp_path, doubles):
    lines = claude_log([{"model": OPEN_MODEL}] * 6)
    for line in lines[1::2]:
        usage = line["message"]["usage"]
        new = usage.pop("cache_creation_input_tokens")
        usage["input_tokens"] = new + (usage["cache_read_input_tokens"] if doubles else 0)
    calls = load_recordings([saved(tmp_path, lines)], 99).calls
    assert [call.usage.prompt_tokens for call in calls] == list(range(10_000, 16_000, 1000))


def test_a_prompt_of_no_tokens_is_no_count():
    assert CHAT.usage({"usage": {"prompt_tokens": 0, "completion_tokens": 0}}) is None
    assert ANTHROPIC.usage({"usage": {"input_tokens": 0, "output_tokens": 0}}) is None


def test_llama_cpp_under_a_clouds_name_is_local_and_a_batch_has_its_own_price():
    answered = model_of({"model": "gpt-3.5-turbo", "timings": {"prompt_n": 1}})
    assert billed_model("gpt-3.5-turbo", answered) == "gpt-3.5-turbo (local)"
    batch = model_of({"model": "claude-sonnet-4-5", "usage": {"service_tier": "batch"}})
    assert batch == "claude-sonnet-4-5 (batch)"


def test_a_time_without_an_offset_is_the_same_everywhere():
    assert time_of("2026-01-01T00:00:00") == time_of("2026-01-01T09:00:00+09:00")


def test_hits_that_were_taken_away_on_purpose_are_not_the_providers_doing(cli, tmp_path):
    log = saved(tmp_path, claude_log([{}] * 6))
    screen = cli("predict", log, "--policy", "mask-2", "--rho", 0).out
    assert "as it ran" not in screen and "not the logged hits" in screen
    causes = cli("explain", log, "--rho", 0, "--json").json["arms"][0]["causes"]
    assert "--rho" in causes[0]["cause"]


def test_a_sound_server_that_hits_half_of_each_prompt_does_not_count_twice():
    assert not counts_cached_twice([[Usage(6000, 3000, 7)] * 9])
    assert not counts_cached_twice([[Usage(100 * n, 100 * (n - 1), 7) for n in range(2, 9)]])


def copied(path, folder, name):
    target = folder / name / path.name
    target.parent.mkdir(exist_ok=True)
    return Path((shutil.copytree if path.is_dir() else shutil.copy)(path, target))


@pytest.mark.lengthy
def test_a_copy_of_a_log_counts_once_in_every_format(shared, tmp_path):
    cases = shared / "cases/local"
    logs = [*cases.glob("*/session.json"), *cases.glob("*/log.jsonl"), *cases.glob("*/session_*")]
    for folder in sorted((shared / "data").iterdir()):
        small = [each for each in sorted(folder.rglob("*.*")) if each.stat().st_size < 2_000_000]
        logs += [each for each in small if each.suffix in SUFFIXES][:6]
    read = 0
    for number, log in enumerate(logs):
        first, second = (copied(log, tmp_path, f"{number}{side}") for side in "ab")
        with suppress(BadInput):
            once = load_recordings([first], EVERY_CALL)
            twice = load_recordings([first, second], EVERY_CALL)
            assert len(twice.calls) == len(once.calls), log
            asides = [sum(len(trace.asides) for trace in each.traces) for each in (once, twice)]
            assert asides[0] == asides[1], log
            read += 1
    assert read > 10


def test_an_older_export_adds_nothing_and_runs_that_only_begin_alike_both_count(tmp_path):
    def requests(calls, last, **time):
        for call in range(calls):
            texts = ["Fix it.", *["More."] * 2 * call, last if call == calls - 1 else "Go."]
            messages = [{"role": "user", "content": text} for text in texts]
            stamp = {key: value + call for key, value in time.items()}
            yield {"model": OPEN_MODEL, "messages": messages, **stamp}

    def calls_in(*logs):
        files = [saved(tmp_path, list(log), f"{n}.jsonl") for n, log in enumerate(logs)]
        return len(load_recordings(files, 99).calls)

    assert calls_in(requests(3, "Go.", timestamp=1e9), requests(5, "Go.", timestamp=1e9)) == 5
    assert calls_in(requests(3, "Stop."), requests(3, "Wait.")) == 6


@pytest.mark.lengthy
def test_a_log_that_passes_a_cap_on_memory_is_named(tmp_path):
    small = saved(tmp_path, claude_log([{}] * 2))
    large = tmp_path / "large.json"
    large.write_text("[" + "{}," * 20_000_000 + "{}]")
    command = f'ulimit -v 900000; exec "{sys.executable}" -m rig explain "{small}" "{large}"'
    done = subprocess.run(["bash", "-c", command], capture_output=True, text=True)
    assert done.returncode == 0 and "Traceback" not in done.stderr
    assert "large.json needs more memory" in " ".join(done.stdout.split())


def test_seconds_are_fitted_only_where_the_calls_times_show_them():
    def lost_seconds(token_s):
        chance = Random(0)
        calls = []
        for number in range(20):
            prompt = 2000 + 500 * number
            cached = 0 if number in (0, 7, 15) else prompt - 500
            usage = Usage(prompt, cached, chance.randrange(20, 400))
            call = logged_call("t", number, usage, "m (local)", 1e9 + number, "agent")
            took_s = token_s * (prompt - cached) + 0.03 * usage.output_tokens + chance.random()
            calls.append(CallEvidence(call, calls[-1] if calls else None, took_s=took_s))
        judge(calls)
        return [wait.seconds for wait in waits(calls).values()]

    assert lost_seconds(0.002) == pytest.approx([10, 18], rel=0.05)
    assert lost_seconds(0) == []
