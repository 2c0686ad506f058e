"""Probes that find out, before the night, whether the engine's counts would mean anything."""

import re

import numpy as np

from rig.calls.sender import Sender
from rig.core.arrays import Ids
from rig.core.checklist import Caution
from rig.core.errors import BadInput
from rig.core.ids import new_id
from rig.core.messages import Tools
from rig.engines.base import EngineFacts, Refused
from rig.record.schema import ALONE
from rig.study.settings import Study
from rig.tokens.tokenizer import Tokenizer

FILLER = "The quick brown fox jumps over the lazy dog. "
OTHER_FILLER = "Pack my box with five dozen liquor jugs. "
UNPARSED_CALL = re.compile(r"<tool_call>|<function=|\[TOOL_CALLS\]|<\|python_tag\|>")


def check_attention(tokenizer: Tokenizer, facts: EngineFacts, predicting: bool) -> str | None:
    others = set(tokenizer.layer_types) - {"full_attention"}
    if others and predicting:
        return Caution(
            f"The model has {', '.join(sorted(others))} layers, for which vLLM's cache follows "
            "other rules than this prediction, and hits less. Measure it with rig replay."
        )
    if not others or facts.block_size == 1:
        return None
    retention = facts.conditions.get("prefix_cache_retention_interval", "unknown")
    return Caution(
        f"The model has {', '.join(sorted(others))} layers, whose cache can resume only at a "
        f"checkpoint (block size {facts.block_size}, retention interval {retention}). An edit "
        "falls back to the checkpoint before it, which exaggerates the cost of masking. In vLLM, "
        "--prefix-cache-retention-interval None keeps a checkpoint for every block."
    )


class CacheProbe:
    def __init__(
        self, study: Study, sender: Sender, tokenizer: Tokenizer, facts: EngineFacts
    ) -> None:
        self._study = study
        self._sender = sender
        size = min(2 * max(facts.block_size or 256, 32) + 1, facts.max_context - 2)
        self._prompts = [np.resize(tokenizer.encode(t), size) for t in (FILLER, OTHER_FILLER)]
        self._salt = new_id()
        self.needs_reset = False
        """Whether only a reset, and no salt, gives an attempt a cold cache."""

    def _cached(self, prompt: Ids, salt: str) -> int | None:
        return self._sender.extend(prompt, prompt[:2], salt).cached_tokens

    def reports(self) -> str:
        if self._cached(self._prompts[0], self._salt) is None:
            raise BadInput(
                "the engine reports no cached tokens, so uncached prefill cannot be measured. "
                "vLLM needs --enable-prompt-tokens-details, and SGLang --enable-cache-report."
            )
        return "the engine reports them"

    def repeats(self) -> str:
        cached = self._cached(self._prompts[0], self._salt)
        if cached and not self._study.engine.prefix_caching:
            raise BadInput("the study has engine.prefix_caching off, and the server has it on.")
        if not cached and self._study.engine.prefix_caching:
            raise BadInput(
                "a repeated prompt missed the cache, so prefix caching is off. Start vLLM with "
                "--enable-prefix-caching, and with one data-parallel rank."
            )
        return f"{cached} of {len(self._prompts[0])} tokens hit"

    def isolates(self) -> str:
        if not self._cached(self._prompts[0], new_id()):
            return "a new salt starts cold"
        if self._study.protocol.loads != [ALONE]:
            raise BadInput("the engine ignores cache_salt, which rho and concurrency rely on.")
        # Two prompts, since a server may set one aside in a second cache that a reset spares.
        self._cached(self._prompts[1], self._salt)
        if self._study.engine.allow_other_traffic or not self._sender.engine.reset():
            raise BadInput(
                "the engine ignores cache_salt and cannot be reset, so attempts would not start "
                "cold. Start llama-server with --parallel 1 --cache-ram 0 --slot-save-path DIR."
            )
        if any(self._cached(prompt, new_id()) for prompt in self._prompts):
            raise BadInput(
                "a reset did not empty the cache. Start llama-server with --cache-ram 0."
            )
        self.needs_reset = True
        return "salts are ignored, but a reset starts cold"


def check_tool_calls(study: Study, sender: Sender, tools: Tools) -> str | None:
    if not tools or sender.source != "measured":
        return None
    fix = "Start vLLM with --enable-auto-tool-choice and the --tool-call-parser for this model."
    ask = [{"role": "user", "content": "Use the bash tool to run: ls"}]
    try:
        reply = sender.chat(ask, tools, min(study.agent.max_output_tokens, 1024), new_id())
    except Refused as refusal:
        raise BadInput(f"{refusal}\n{fix}") from None
    if reply.message.get("tool_calls"):
        return "a tool call came back parsed"
    if UNPARSED_CALL.search(reply.message["content"]) and reply.finish_reason != "length":
        raise BadInput(f"a tool call came back as text: {reply.message['content']:.200}\n{fix}")
    return Caution(f"Asked to call a tool, the model did not. It may be too weak. Or: {fix}")


def warm_up(sender: Sender, tokenizer: Tokenizer, tools: Tools) -> None:
    """A small request of the kind that the attempts will send, under a salt of its own."""
    messages = [{"role": "user", "content": FILLER * 4}]
    if sender.source == "measured":
        sender.chat(messages, tools, 8, new_id())
    else:
        prompt = tokenizer.prompt_ids(messages, None)
        sender.extend(prompt, prompt[:8], new_id())
