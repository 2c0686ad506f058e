"""From messages to the token ids that vLLM would make of them."""

import json
from collections.abc import Callable
from functools import lru_cache
from os.path import commonprefix
from typing import Any

import numpy as np
from jinja2 import TemplateError

from rig.engines.base import Ids, Tools
from rig.errors import BadInput
from rig.files import digest, read_text
from rig.policies.history import Message
from rig.study import Study

_QUESTION: Message = {"role": "user", "content": "Go on."}


class Tokenizer:
    """A model's tokenizer and chat template, which tokenizes repeated text only once."""

    def __init__(self, study: Study) -> None:
        template = read_text(study.chat_template) if study.chat_template else None
        # AutoTokenizer, as in vLLM: for some models the raw tokenizer.json gives other ids.
        from transformers import AutoTokenizer

        name = study.tokenizer or study.model
        try:
            self._auto = AutoTokenizer.from_pretrained(
                name, revision=None if study.tokenizer else study.revision
            )
        except (OSError, ValueError) as error:
            raise BadInput(
                f"cannot load the tokenizer of '{name}'. Is it a model on the hub or a folder? "
                f"If a server knows it by another name, set 'tokenizer'. The cause: {error}"
            ) from None
        if template is not None:
            self._auto.chat_template = template
        if not self._auto.chat_template:
            raise BadInput(f"'{name}' has no chat template. Give one with --chat-template.")
        self._template_kwargs = study.chat_template_kwargs
        self._marker = self._find_marker()
        self._cached: Callable[[str], Ids] = self.encode
        self.forget()

    @property
    def fingerprint(self) -> str:
        return digest([self._auto.chat_template, self._auto.get_vocab()])

    @property
    def end_ids(self) -> set[int]:
        return {self._auto.eos_token_id} - {None}

    def forget(self) -> None:
        """Drop the remembered text, so that no attempt saves time through an earlier one."""
        self._cached = lru_cache(maxsize=4096)(self.encode)

    def encode(self, text: str) -> Ids:
        return np.array(self._auto.encode(text, add_special_tokens=False, verbose=False), np.int32)

    def decode(self, ids: list[int]) -> str:
        return str(self._auto.decode(ids))

    def render(self, messages: list[Message], tools: Tools, open_reply: bool = True) -> str:
        try:
            text: str = self._auto.apply_chat_template(
                [_for_template(message) for message in messages],
                tools=tools,
                add_generation_prompt=open_reply,
                tokenize=False,
                **self._template_kwargs,
            )
        except (TemplateError, TypeError) as error:
            raise BadInput(f"the chat template cannot render the prompt: {error}") from None
        return text

    def prompt_ids(self, messages: list[Message], tools: Tools) -> Ids:
        text = self.render(messages, tools)
        if not self._marker:
            return self.encode(text)
        first, *rest = text.split(self._marker)
        return np.concatenate(
            [self._cached(first), *(self._cached(self._marker + p) for p in rest)]
        )

    def reply_ids(self, reply: Message, tools: Tools) -> Ids:
        """The tokens that a model would write to give this reply, its end token included."""
        before = self.render([_QUESTION], tools)
        after = self.render([_QUESTION, reply], tools, open_reply=False)
        return self.encode(after[len(commonprefix([before, after])) :].rstrip())

    def count(self, message: Message) -> int:
        parts = [message.get("content") or "", message.get("reasoning") or ""]
        for call in message.get("tool_calls") or ():
            parts += [call["function"]["name"], call["function"]["arguments"]]
        return sum(len(self._cached(part)) for part in parts)

    def _find_marker(self) -> str | None:
        """A special token of the template before which text can be cut without changing any id.

        The tokenizer itself cuts at added tokens before it does anything else, provided that the
        token takes in no neighbouring text and that no other added token can overlap it.
        """
        if not getattr(self._auto, "is_fast", False) or self._auto.split_special_tokens:
            return None
        added = list(self._auto.added_tokens_decoder.values())
        sample = self.render([_QUESTION, {"role": "assistant", "content": "Yes."}, _QUESTION], None)
        for token in sorted(added, key=lambda token: -sample.count(token.content)):
            text: str = token.content
            if text not in sample:
                break
            loose = token.lstrip or token.single_word or token.normalized or text[0].isspace()
            if not loose and not any(_runs_into(other.content, text) for other in added):
                return text
        return None


def _runs_into(other: str, marker: str) -> bool:
    """Whether a match of `other` could cover the start of a `marker`, from before it."""
    tails = (other[i:] for i in range(1, len(other)))
    return any(marker.startswith(tail) or tail.startswith(marker) for tail in tails)


def _for_template(message: Message) -> Message:
    """A message as vLLM hands it to a template."""
    if message.get("reasoning"):
        message = {**message, "reasoning_content": message["reasoning"]}
    if message.get("tool_calls"):
        calls = [
            {**call, "function": {**call["function"], "arguments": _arguments(call)}}
            for call in message["tool_calls"]
        ]
        message = {**message, "tool_calls": calls}
    return message


def _arguments(call: dict[str, Any]) -> dict[str, Any]:
    try:
        arguments = json.loads(call["function"]["arguments"])
    except ValueError:
        return {}
    return arguments if isinstance(arguments, dict) else {}
