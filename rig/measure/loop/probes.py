"""Finds out, before a run, whether the engine's counts would mean anything.

A check returns a line for the checklist, or None where it does not apply, and raises BadInput where
the run cannot go on. A salt is a value sent with a request that keeps its cache entries apart from
those of other salts.
"""

import re
import time

import numpy as np

from rig.cache.shape import Shape
from rig.core.arrays import Ids
from rig.core.checklist import Caution
from rig.core.clock import now_s
from rig.core.errors import BadInput
from rig.core.ids import new_id
from rig.core.messages import Tools
from rig.measure.call.sender import Sender
from rig.measure.engines.base import EngineFacts, Refused
from rig.record.schema import ALONE
from rig.settings.study import Study
from rig.tokens.tokenizer import Tokenizer

FILLER = "The quick brown fox jumps over the lazy dog. "
OTHER_FILLER = "Pack my box with five dozen liquor jugs. "
ASSUMED_BLOCK_TOKENS = 256  # for an engine that does not tell its block size
SMALLEST_UNIT_TOKENS = 32
# A hybrid model's cached states lie at most this many tokens apart. SGLang's lie 256 apart by
# default, whatever its page's size.
STATES_APART = 1024
PROBE_REPLY_TOKENS = 2
TOOL_CALL_TOKENS = 1024  # the most that the model may write when asked for a tool call
WARM_UP_REPLY_TOKENS = 8

# The reference request is small and always the same, so its time shows a slowed engine.
REFERENCE_TOKENS = 30
REFERENCE_REPLY_TOKENS = 3
FEWEST_REFERENCE_TRIES = 2
MOST_REFERENCE_TRIES = 6
REFERENCE_PAUSE_S = 0.2
# It counts as slow above this factor times the quickest so far, plus the slack.
SLOW_FACTOR = 1.25
SLOW_SLACK_S = 0.01

UNPARSED_CALL = re.compile(r"<tool_call>|<function=|\[TOOL_CALLS\]|<\|python_tag\|>")


def check_attention(tokenizer: Tokenizer, facts: EngineFacts) -> str | None:
    """Warn of a model whose layers are not all cached as full attention is.

    Such a cache hits less, which changes how the policies compare. `eager` is the policy that never
    edits, and ρ* is the chance of keeping the cache at which two policies cost the same.
    """
    if facts.layout is None:
        return Caution(
            "The rig has no model of how this engine caches this model's layers, so hits are not "
            "checked, and ρ* under load assumes full attention."
        )
    if facts.layout.plain:
        return None
    others = set(Shape(tokenizer.model_config).layer_types) - {"full_attention"}
    return Caution(
        f"The model has {', '.join(sorted(others))} layers, whose cache resumes only at places "
        f"that vLLM kept, in blocks of {facts.block_size} tokens. Every call then prefills some "
        "old text again, which hurts eager most: ratios to it are lower than with full attention."
    )


class CacheProbe:
    """Three checks of the prefix cache. They run in order, since each uses what the last cached."""

    def __init__(
        self, study: Study, sender: Sender, tokenizer: Tokenizer, facts: EngineFacts
    ) -> None:
        self._study = study
        self._sender = sender
        unit = max(facts.block_size or ASSUMED_BLOCK_TOKENS, SMALLEST_UNIT_TOKENS)
        if "state" in Shape(tokenizer.model_config).groups:
            unit = max(unit, STATES_APART)
        # The prompts fill two whole units of the cache, since a prompt's last token never hits.
        size = min(2 * unit + 1, facts.max_context - PROBE_REPLY_TOKENS)
        self._prompts = [np.resize(tokenizer.encode(text), size) for text in (FILLER, OTHER_FILLER)]
        self._salt = new_id()
        self.needs_reset = False
        """Whether only a reset, and no salt, gives an attempt a cold cache."""

    def _cached(self, prompt: Ids, salt: str) -> int | None:
        """Send the prompt, and return the number of cached tokens that the engine reports."""
        return self._sender.extend(prompt, prompt[:PROBE_REPLY_TOKENS], salt).cached_tokens

    def reports(self) -> str:
        """Check that the engine reports cached tokens at all."""
        if self._cached(self._prompts[0], self._salt) is None:
            raise BadInput(
                "the engine reports no cached tokens, so uncached prefill cannot be measured. "
                "vLLM needs --enable-prompt-tokens-details, and SGLang --enable-cache-report."
            )
        return "the engine reports them"

    def repeats(self) -> str:
        """Check that a repeated prompt hits the cache if, and only if, the study wants caching."""
        cached = self._cached(self._prompts[0], self._salt)
        wanted = self._study.engine.prefix_caching and not self._sender.engine.uncached
        if cached and not wanted:
            raise BadInput("the study has engine.prefix_caching off, and the server has it on.")
        if not cached and wanted:
            raise BadInput(
                "a repeated prompt missed the cache, so prefix caching is off. Start vLLM with "
                "--enable-prefix-caching, and with one data-parallel rank."
            )
        return f"sent twice, a prompt of {len(self._prompts[0])} tokens had {cached} cached"

    def isolates(self) -> str:
        """Check that an attempt can start with a cold cache, by a new salt or else by a reset.

        If only a reset works, this sets `needs_reset`, and the session then resets before each
        attempt.
        """
        if not self._cached(self._prompts[0], new_id()):
            return "each attempt can start with an empty cache, since the engine honours cache_salt"
        if self._study.protocol.loads != [ALONE]:
            raise BadInput("the engine ignores cache_salt, which rho and concurrency rely on.")
        if arms := self._study.uncached_arms:
            raise BadInput(
                f"the engine ignores cache_salt, so {arms[0]} cannot run without prefix caching."
            )
        # A second prompt is sent, since a server may then set the first aside in another cache,
        # which a reset spares.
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
    """Check that the server parses a live model's tool calls, and does not pass them as text."""
    if not tools or not sender.kind.has_live_model:
        return None
    fix = "Start vLLM with --enable-auto-tool-choice and the --tool-call-parser for this model."
    ask = [{"role": "user", "content": "Use the bash tool to run: ls"}]
    try:
        reply = sender.chat(
            ask, tools, min(study.agent.max_output_tokens, TOOL_CALL_TOKENS), new_id()
        )
    except Refused as refusal:
        raise BadInput(f"{refusal}\n{fix}") from None
    if reply.message.get("tool_calls"):
        return "a tool call came back parsed"
    if UNPARSED_CALL.search(reply.message["content"]) and reply.finish_reason != "length":
        raise BadInput(f"a tool call came back as text: {reply.message['content']:.200}\n{fix}")
    return Caution(f"Asked to call a tool, the model did not. It may be too weak. Or: {fix}")


def warm_up(sender: Sender, tokenizer: Tokenizer, tools: Tools) -> None:
    """Send a small request of the kind that the attempts will send, under a salt of its own.

    It comes before each block of attempts, so that none pays for the engine's slower first request.
    """
    messages = [{"role": "user", "content": FILLER * 4}]
    if sender.kind.has_live_model:
        sender.chat(messages, tools, WARM_UP_REPLY_TOKENS, new_id())
    else:
        prompt = tokenizer.prompt_ids(messages, None)
        sender.extend(prompt, prompt[:WARM_UP_REPLY_TOKENS], new_id())


def reference_seconds(sender: Sender, tokenizer: Tokenizer, quickest_s: float) -> float:
    """Return the least time of a few tries of the reference request.

    While it is slower than `quickest_s`, the best so far, it is tried a few more times, so that a
    moment's delay or a cold card does not count.
    """
    prompt = np.resize(tokenizer.encode(FILLER), REFERENCE_TOKENS)
    slow_s = SLOW_FACTOR * quickest_s + SLOW_SLACK_S
    times: list[float] = []
    while len(times) < MOST_REFERENCE_TRIES:
        if len(times) >= FEWEST_REFERENCE_TRIES:
            if min(times) <= slow_s:
                break
            time.sleep(REFERENCE_PAUSE_S)
        start_s = now_s()
        sender.extend(prompt, prompt[:REFERENCE_REPLY_TOKENS], new_id())
        times.append(now_s() - start_s)
    return min(times)
