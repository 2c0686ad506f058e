"""What `rig doctor` and `rig verify` find out about a card before the night."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
from fakes import FakeCard, install_cards

from rig.core import hub
from rig.core.errors import BadInput, RigError
from rig.measure.engines.base import EngineFacts
from rig.measure.loop.probes import CacheProbe
from rig.measure.machine import check_memory
from rig.measure.meters.nvml import find_cards
from rig.settings.study import Study

GIB = 2**30
CONFIG = {"num_hidden_layers": 48, "num_attention_heads": 32, "num_key_value_heads": 4}


@pytest.fixture
def card(cli, monkeypatch):
    """A 4090, a hub that tells of 29 GiB of weights, and a vLLM that was built for CUDA 13."""
    card = FakeCard("GPU-a", 10)
    card.free = 23 * GIB
    install_cards(monkeypatch, card)
    Path("config.json").write_text(json.dumps({"text_config": CONFIG | {"head_dim": 128}}))
    files = [SimpleNamespace(rfilename=f"layers-{i}.safetensors", size=GIB) for i in range(29)]
    monkeypatch.setattr(
        "huggingface_hub.model_info", lambda *_, **__: SimpleNamespace(siblings=files)
    )
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, **__: "config.json")
    monkeypatch.setattr("rig.cli.runs.load_tasks", None)  # it would download the tasks
    card.files, card.packages = files, Path("env/lib/python3.12/site-packages")
    (card.packages / "torch").mkdir(parents=True)
    (card.packages / "torch/version.py").write_text("cuda: Optional[str] = '13.0'\n")
    Path("env/bin").mkdir()
    Path("env/bin/vllm").touch(0o755)
    return card


def failures(cli, study):
    ran = cli("doctor", study, "--set", "engine.program=env/bin/vllm", "--json")
    checks = json.loads(ran.out)["checks"]
    return {check["check"]: check["detail"] for check in checks if check["status"] == "failed"}


def test_a_model_that_is_too_large_is_found_before_its_download(cli, card):
    (detail,) = failures(cli, "paper").values()
    assert "weights 29.0 GiB + KV cache 6.0 GiB, 23.0 free" in detail
    assert "studies fit: paper-24gb" in detail
    assert "studies fit: paper-24gb" in cli("doctor").out


def test_an_old_driver_and_missing_kernels_are_found(cli, card, monkeypatch):
    monkeypatch.setattr("rig.measure.engines.vllm_process.CUDA_HOME", "nowhere")
    monkeypatch.setenv("PATH", "")
    for name in ("CUDA_HOME", "CUDA_PATH"):
        monkeypatch.delenv(name, raising=False)
    card.cuda = 12040
    del card.files[18:]
    found = failures(cli, "paper-24gb")
    assert list(found) == ["driver", "compiler", "kernels"]
    assert "build-essential" in found["compiler"]
    monkeypatch.setattr("rig.measure.machine.check_compiler", lambda _: "It is there.")
    assert ("580" in found["driver"], "download-kernels" in found["kernels"]) == (True, True)
    card.capability = (9, 0)
    assert list(failures(cli, "paper-24gb")) == ["driver"]
    card.capability = (8, 6)
    (card.packages / "flashinfer_cubin").mkdir()
    assert list(failures(cli, "paper-24gb")) == ["driver"]


def test_missing_python_headers_are_found(cli, card):
    python = Path("env/bin/python")
    python.write_text("#!/bin/sh\necho /no/headers\n")
    python.chmod(0o755)
    assert "python3-dev" in failures(cli, "paper")["compiler"]
    python.unlink()
    assert "compiler" not in failures(cli, "paper")


def test_without_a_card_the_doctor_says_so_and_asks_no_hub(cli, card, monkeypatch):
    install_cards(monkeypatch)
    assert "none was found" in failures(cli, "paper-24gb")["GPU"]


def test_tasks_that_cannot_be_fetched_are_one_failed_check(cli, monkeypatch):
    def no_hub(_):
        raise RigError("the hub gives no answer")

    monkeypatch.setattr("rig.cli.runs.load_tasks", no_hub)
    ran = cli("doctor", "paper-24gb", "--url", "http://127.0.0.1:1")
    first, second = ran.out.splitlines()
    assert (ran.status, "GPU: " in first, second) == (
        1,
        True,
        "failed   study: the hub gives no answer",
    )


@pytest.mark.parametrize("apart", [256, 1024])
def test_the_probe_reaches_a_hybrids_first_state(apart):
    def extend(prompt, reply, salt):
        return SimpleNamespace(cached_tokens=(len(prompt) - 1) // apart * apart)

    config = CONFIG | {"full_attention_interval": 4}
    tokenizer = SimpleNamespace(model_config=config, encode=lambda _: [1, 2, 3])
    sender = SimpleNamespace(extend=extend, engine=SimpleNamespace(uncached=False))
    probe = CacheProbe(Study(model="m"), sender, tokenizer, EngineFacts(32768, 1, {}))
    assert probe.repeats() == "2048 of 2049 tokens hit"


def test_weights_that_a_repository_holds_twice_count_once(tmp_path):
    for name in ("model-1", "model-2", "consolidated"):
        (tmp_path / f"{name}.safetensors").write_bytes(b"x" * 10)
    assert hub.weight_bytes(str(tmp_path), None) == (20, 20)


@pytest.fixture
def verified(cli, study, fake, monkeypatch):
    monkeypatch.setattr("rig.measure.loop.metered_session.LISTEN_S", 0.02)
    fake.max_context = 2000

    def verify(*more):
        engine = f"engine={{url: '{fake.url}'}}"
        ran = cli("verify", study, "--set", engine, "--minutes", 0.02, *more)
        document = json.loads(Path("rig-verify.json").read_text())
        assert ran.status == (not document["passed"]) == ("\nfail" in "\n" + ran.out)
        assert Path("rig-verify.json").stat().st_size < 20_000 and "host" not in document
        return {check["check"]: check["status"] for check in document["checks"]}

    return verify


def test_verify_without_a_card_says_what_it_left_out(verified):
    found = verified()
    assert {found[name] for name in ("hits under eager", "hits under mask-5", "tool call")} == {
        "pass"
    }
    assert {found[name] for name in ("energy counter", "idle drift")} == {"left out"}
    assert {found["identical arms, s"], found["profile, s"]} <= {"pass", "fail"}


def test_verify_fails_what_is_wrong(verified, fake, monkeypatch):
    monkeypatch.setattr(FakeCard, "millijoules", lambda card: card.joules() * 570)
    install_cards(monkeypatch, card := FakeCard("GPU-a", 100))
    hit, fake.probe_reply = fake.hit, {"content": "<tool_call>ls"}
    fake.hit = lambda *request: min(hit(*request), 96)
    fake.before = lambda _: card.draw(100 + len(fake.requests))
    found = verified("--set", "meters.gpus=[GPU-a]")
    for check in ("energy counter", "idle drift", "hits under eager", "tool call"):
        assert found[check] == "fail"


def test_verify_keeps_the_cause_of_a_failed_start(verified, fake):
    fake.reports_cached = False
    assert verified()["the run"] == "fail"
    assert "--enable-prompt-tokens-details" in Path("rig-verify.json").read_text()


def test_the_doctor_shows_every_failure_with_its_fix(cli, study, fake, bubblewrap):
    Path("t.jinja").write_text("{% for m in messages %}{{ m }}{% endfor %}{{ messages | length }}")
    fake.caching, fake.probe_reply = False, {"content": "<function=bash>ls</function>"}
    engine = f"engine={{url: '{fake.url}'}}"
    options = ("--set", engine, "--set", "agent.replies=live", "--chat-template", "t.jinja")
    ran = cli("doctor", study, *options, "--json")
    found = {check["check"]: check for check in json.loads(ran.out)["checks"]}
    assert (ran.status, found["cached tokens"]["status"]) == (1, "ok")
    for name, status, fix in [
        ("a repeat", "failed", "--enable-prefix-caching"),
        ("tool calls", "failed", "--tool-call-parser"),
        ("chat template", "warning", "preserve_thinking"),
    ]:
        assert (found[name]["status"], fix in found[name]["detail"]) == (status, True)
    assert not Path("runs").exists()
    assert "sandbox: bubblewrap works" in cli("doctor").out


def test_weights_and_cache_are_held_against_free_memory(tmp_path, monkeypatch):
    config = {"num_hidden_layers": 48, "num_attention_heads": 32, "num_key_value_heads": 4}
    (tmp_path / "config.json").write_text(json.dumps(config | {"head_dim": 128}))
    with (tmp_path / "model.safetensors").open("wb") as weights:
        weights.truncate(2**30)
    card = FakeCard("GPU-a", 10)
    card.free = 5 * 2**30
    install_cards(monkeypatch, card)

    def check(args):
        engine = {"kind": "vllm", "max_context": 65536, "args": args}
        return check_memory(Study(model=str(tmp_path), engine=engine), find_cards()[0])

    assert "KV cache 3.0 GiB" in check("--kv-cache-dtype fp8")
    with pytest.raises(BadInput, match=r"weights 1\.0 GiB \+ KV cache 6\.0 GiB, 5\.0 free"):
        check("")
