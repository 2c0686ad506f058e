"""Probes that find out, before the night, whether the engine's counts would mean anything."""

import json

import numpy as np

from rig.engines.base import EngineFacts, Reply
from rig.errors import BadInput
from rig.meters.calls import Caller, new_id
from rig.policies.history import Message, Tools
from rig.tokens.tokenizer import Tokenizer

FILLER = "The quick brown fox jumps over the lazy dog. "


def check_template(tokenizer: Tokenizer, tools: Tools) -> None:
    """Some templates leave tool calls out of the prompt, and every count would be too low."""
    if not tools:
        return
    function = {"name": "bash", "arguments": json.dumps({"command": "first_probe"})}
    call = {"id": "call00001", "type": "function", "function": function}
    messages: list[Message] = [
        {"role": "user", "content": "Go on."},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": "second_probe"},
    ]
    text = tokenizer.template.render(messages, tools)
    if "first_probe" not in text or "second_probe" not in text:
        raise BadInput(
            "the model's chat template drops tool calls or their results from the prompt. Use "
            "--set agent.actions=text, or another template, such as --chat-template chatml.jinja."
        )


def check_cache(caller: Caller, tokenizer: Tokenizer, facts: EngineFacts) -> None:
    """A repeated prompt must hit, and the same prompt under another salt must not."""
    size = min(2 * max(facts.block_size or 256, 32) + 1, facts.max_context - 2)
    prompt = np.resize(tokenizer.encode(FILLER), size)

    def probe(salt: str) -> Reply:
        return caller.extend(prompt, prompt[:2], salt)

    salt = new_id()
    if probe(salt).cached_tokens is None:
        raise BadInput(
            "the engine reports no cached tokens, so uncached prefill cannot be measured. "
            "Start vLLM with --enable-prompt-tokens-details."
        )
    if not probe(salt).cached_tokens:
        raise BadInput(
            "a repeated prompt missed the cache, so prefix caching is off. Start vLLM with "
            "--enable-prefix-caching, and with one data-parallel rank."
        )
    if probe(new_id()).cached_tokens:
        raise BadInput("the engine ignores cache_salt, so attempts would not start cold.")


def warm_up(caller: Caller, tokenizer: Tokenizer, tools: Tools) -> None:
    """A small request of the kind that the attempts will send, under a salt of its own."""
    messages = [{"role": "user", "content": FILLER * 4}]
    if caller.source == "measured":
        caller.chat(messages, tools, 8, new_id())
    else:
        prompt = tokenizer.prompt_ids(messages, None)
        caller.extend(prompt, prompt[:8], new_id())
