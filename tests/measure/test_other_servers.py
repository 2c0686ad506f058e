"""The `openai` engine against the real llama-server, and `sglang` against its protocol."""

import json
import os
import shutil
from contextlib import contextmanager, suppress
from pathlib import Path

import fakes
import gguf
import numpy as np
import pytest
import requests
from helpers import ROOT, bash, counts, eventually
from real_vllm import free_port

from rig.core.process import ProcessGroup


def write_gguf(model, path, width=64):
    """A one-layer Llama with random weights and the tiny model's tokenizer."""
    bpe = json.loads(Path(model, "tokenizer.json").read_text())["model"]
    tokens = sorted(bpe["vocab"], key=bpe["vocab"].get)
    out = gguf.GGUFWriter(path, "llama")
    out.add_context_length(16384)
    out.add_embedding_length(width)
    out.add_feed_forward_length(width)
    out.add_block_count(1)
    out.add_head_count(1)
    out.add_layer_norm_rms_eps(1e-5)
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("gpt-2")
    out.add_token_list(tokens)
    out.add_token_types([3 if token.startswith("<|im_") else 1 for token in tokens])
    out.add_token_merges([" ".join(pair) for pair in bpe["merges"]])
    out.add_bos_token_id(0)
    out.add_eos_token_id(1)
    out.add_add_bos_token(False)
    matrices = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    shapes = {"token_embd": (len(tokens), width), "output_norm": width}
    shapes |= {f"blk.0.{name}": width for name in ("attn_norm", "ffn_norm")}
    shapes |= {f"blk.0.{name}": (width, width) for name in matrices}
    for name, shape in shapes.items():
        weights = np.random.default_rng(0).normal(0, 0.1, shape).astype(np.float32)
        out.add_tensor(f"{name}.weight", weights)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


@pytest.fixture
def llama(tiny, tmp_path):
    if not (program := shutil.which(os.environ.get("RIG_TEST_LLAMA_SERVER", ""))):
        pytest.skip("there is no llama-server: set RIG_TEST_LLAMA_SERVER to its program")
    write_gguf(tiny, tmp_path / "tiny.gguf")

    @contextmanager
    def serve(*extra):
        port, log = free_port(), tmp_path / "llama.log"
        url = f"http://127.0.0.1:{port}"
        command = [program, "--model", tmp_path / "tiny.gguf", "--alias", tiny, "--threads", 1]
        command += ["--host", "127.0.0.1", "--port", port, "--parallel", 1, "--ctx-size", 4096]
        command += ["--chat-template-file", ROOT / "configs/chatml.jinja", *extra]

        def healthy():
            assert group.leader.poll() is None, log.read_text()[-3000:]
            with suppress(requests.RequestException):
                return requests.get(f"{url}/health", timeout=5).ok

        with log.open("wb") as output:
            group = ProcessGroup([str(part) for part in command], output)
        try:
            eventually(healthy)
            yield "--set", f"engine={{kind: openai, url: '{url}', max_context: 4096}}"
        finally:
            group.stop()

    return serve


def test_llama_server_gives_the_counts_of_a_token_exact_cache(cli, study, llama, bubblewrap):
    Path("p.py").write_text("def pad(h): return [*h, {'role': 'user', 'content': 'a ' * 9000}]")
    live = ("--set", "agent={actions: text, prompt: short, max_output_tokens: 4}")
    with llama("--cache-ram", 0, "--slot-save-path", Path.cwd()) as engine:
        scripted = cli("run", study, *engine, "--out", "scripted", "--json").json
        arms = cli("run", study, *engine, *live, "--policy", "p.py:pad", "--json").arms
    assert counts(scripted) == counts(cli("run", study, "--out", "embedded", "--json").json)
    assert any("other clients could not be detected" in note for note in scripted["notes"])
    assert (arms["eager"]["calls"], arms["eager"]["cached_tokens"] > 0) == (3, True)
    assert arms["p.py:pad"]["statuses"] == {"ContextOverflow": 1}


@pytest.mark.parametrize(
    ("extra", "fix"), [((), "--slot-save-path"), (("--slot-save-path", "."), "did not empty")]
)
def test_a_llama_server_that_cannot_start_cold_is_refused(cli, study, llama, extra, fix):
    with llama(*extra) as engine:
        ran = cli("run", study, *engine)
    assert ran.status == 2
    assert fix in ran.err


def test_sglang_by_its_protocol(on_fake, fake, monkeypatch, bubblewrap):
    get, post, flushes = fakes.Handler.do_GET, fakes.Handler.do_POST, []

    def sglang_get(handler):
        if handler.path == "/server_info":
            return handler.answer('{"version": "1.0.1", "page_size": 1, "api_key": "hush"}')
        if handler.path == "/metrics":
            return handler.answer("".join(f"sglang:{k} {n}\n" for k, n in fake.counters.items()))
        return get(handler)

    def sglang_post(handler):
        if handler.path == "/flush_cache":
            return flushes.append(handler.answer("Cache flushed."))
        return post(handler)

    def too_many(body):
        if body["max_tokens"] > fake.max_context - 200:
            return "Requested token count exceeds the model's maximum context length.", 400
        return None

    monkeypatch.setattr(fakes.Handler, "do_GET", sglang_get)
    monkeypatch.setattr(fakes.Handler, "do_POST", sglang_post)
    fake.max_context, fake.before, fake.replies = 4200, too_many, [bash("ls")] * 4
    options = ("--engine", "sglang", "--set", "agent.replies=live", "--max-calls", 2, "--json")
    summary = on_fake(*options).json
    assert (summary["engine"], len(flushes)) == ("SGLang 1.0.1", 2)
    assert [arm["statuses"] for arm in summary["arms"]] == [{"LimitsExceeded": 1}] * 2
    assert "hush" not in Path("run/manifest.json").read_text()
