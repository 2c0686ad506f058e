"""Tokenizes prompts that repeat most of their text, with work only for the text that is new."""

from copy import copy
from functools import cached_property
from typing import Any, cast

import numpy as np
import tokenizers
from numpy.typing import NDArray

from rig.errors import BadInput
from rig.files import digest, read_text
from rig.policies.history import Message, Tools, copy_message
from rig.study import NO_MODEL, Study
from rig.tokens.convert import converted
from rig.tokens.template import ChatTemplate

Ids = NDArray[np.int32]
QUESTION: Message = {"role": "user", "content": "Go on."}


class Tokenizer:
    """Gives exactly the ids of rendering and tokenizing each prompt in full.

    A tokenizer cuts text at special tokens before it does anything else, so the stretches between
    them are tokenized once each. With a separable template, messages are rendered once each too.
    """

    def __init__(self, study: Study) -> None:
        self._study = study
        self.forget()

    def load(self) -> None:
        """Nothing is read until it is needed, since a log of token ids needs no model."""
        if self._study.model != NO_MODEL:
            self.prompt_ids([QUESTION], None)

    @cached_property
    def _data(self) -> dict[str, Any]:
        study = self._study
        return converted(
            study.tokenizer or study.model, None if study.tokenizer else study.revision
        )

    @cached_property
    def _backend(self) -> Any:
        return tokenizers.Tokenizer.from_str(self._data["tokenizer"])

    @cached_property
    def template(self) -> ChatTemplate:
        study = self._study
        source = (
            read_text(study.chat_template) if study.chat_template else self._data["chat_template"]
        )
        if not isinstance(source, str):
            lack = "several chat templates" if source else "no chat template"
            raise BadInput(f"'{study.model}' has {lack}. Give one with --chat-template.")
        return ChatTemplate(source, self._data["special_tokens"] | study.chat_template_kwargs)

    @property
    def end_id(self) -> int | None:
        return cast(int | None, self._data["end_id"])

    @property
    def layer_types(self) -> list[str]:
        return [] if self._study.model == NO_MODEL else self._data["layer_types"] or []

    @property
    def fingerprint(self) -> str | None:
        if self._study.model == NO_MODEL:
            return None
        return digest([self.template.source, self._data["vocabulary"]])

    def forget(self) -> None:
        """Drop the remembered text, which bounds memory and gives each attempt the same start."""
        self._stretches: dict[str, Ids] = {}
        self._opening: _Opening | None = None
        self._replies: dict[int, tuple[Message, Tools, Ids]] = {}
        self._shortened: dict[tuple[str, float], str] = {}
        self._question: tuple[Tools, str] | None = None

    def fresh(self) -> "Tokenizer":
        """The same tokenizer with a memory of its own, for one attempt or one thread."""
        other = copy(self)
        other.forget()
        return other

    def encode(self, text: str) -> Ids:
        if text not in self._stretches:
            self._encode_all([text])
        return self._stretches[text]

    def learn(self, messages: list[Message], replies: list[Message], tools: Tools) -> None:
        """Tokenize a whole recording in one batch, which the tokenizer spreads over all cores."""
        reply_texts = [self._reply_text(reply, tools) for reply in replies]
        stretches = self._cut(self.template.render(messages, tools))
        self._encode_all(
            [text for text in {*stretches, *reply_texts} if text not in self._stretches]
        )
        for reply, text in zip(replies, reply_texts, strict=True):
            self._replies[id(reply)] = (reply, tools, self._stretches[text])

    def _encode_all(self, texts: list[str]) -> None:
        # A lone surrogate, which JSON can hold, is no character to a tokenizer.
        whole = [text.encode(errors="replace").decode() for text in texts]
        encodings = self._backend.encode_batch_fast(whole, add_special_tokens=False)
        for text, encoding in zip(texts, encodings, strict=True):
            self._stretches[text] = np.array(encoding.ids, np.int32)

    def decode(self, ids: list[int]) -> str:
        return str(self._backend.decode(ids, skip_special_tokens=False))

    def shorten(self, text: str, share: float) -> str:
        if not text or share <= 0:
            return ""
        if (text, share) not in self._shortened:
            ids = self.encode(text)
            start = self.decode(ids[: round(len(ids) * share)].tolist())
            self._shortened[text, share] = start.rstrip("\N{REPLACEMENT CHARACTER}")
        return self._shortened[text, share]

    def count(self, message: Message) -> int:
        if message["role"] != "assistant":
            return len(self.encode(message["content"]))
        parts = [message.get("content") or "", message.get("reasoning") or ""]
        for call in message.get("tool_calls") or ():
            parts += [call["function"]["name"], call["function"]["arguments"]]
        return sum(len(self.encode(part)) for part in parts)

    def prompt_ids(self, messages: list[Message], tools: Tools) -> Ids:
        parts = self._by_message(messages, tools) if self.template.separable else None
        if parts is None:
            return self._by_stretch(self.template.render(messages, tools))
        return np.concatenate(parts)

    def reply_ids(self, reply: Message, tools: Tools) -> Ids:
        """The tokens that a model would write to give this reply, its end token included."""
        if (learnt := self._replies.get(id(reply))) and learnt[1] is tools:
            return learnt[2]
        return self.encode(self._reply_text(reply, tools))

    def _reply_text(self, reply: Message, tools: Tools) -> str:
        if self._question is None or self._question[0] is not tools:
            self._question = tools, self.template.render([QUESTION], tools)
        before = self._question[1]
        after = self.template.render([QUESTION, reply], tools, open_reply=False)
        while not after.startswith(before):  # the prompt may open a thought that `after` lacks
            before = before[:-1]
        return after[len(before) :].rstrip()

    def _cut(self, text: str) -> list[str]:
        if not self.marker:
            return [text]
        first, *rest = text.split(self.marker)
        return [first, *(self.marker + stretch for stretch in rest)]

    def _by_stretch(self, text: str) -> Ids:
        return np.concatenate([self.encode(stretch) for stretch in self._cut(text)])

    def _by_message(self, messages: list[Message], tools: Tools) -> list[Ids] | None:
        """The prompt in parts, or None if one of them does not start where text can be cut."""
        opening = self._opening
        if opening is None or opening.first != messages[0] or opening.tools != tools:
            head, tail = self.template.around_seam(messages[:1], tools)
            opening = self._opening = _Opening(copy_message(messages[0]), tools, len(head))
            opening.head, opening.tail = self._by_stretch(head), self._from_cut(tail)
        parts = [opening.head]
        for message in messages[1:]:
            alike = opening.known.setdefault((message["content"], message.get("tool_call_id")), [])
            for known, ids in alike:  # noqa: B007 (the match is used below)
                if known == message:
                    break
            else:
                text, _ = self.template.around_seam([opening.first, message], tools)
                ids = self._from_cut(text[opening.length :])
                alike.append((copy_message(message), ids))
            if ids is None:
                return None
            parts.append(ids)
        return None if opening.tail is None else [*parts, opening.tail]

    def _from_cut(self, text: str) -> Ids | None:
        at_cut = not text or (self.marker and text.startswith(self.marker))
        return self._by_stretch(text) if at_cut else None

    @cached_property
    def marker(self) -> str | None:
        """A special token of the template before which text can be cut without changing any id.

        It must take in no text before it, and no other added token may be able to overlap it.
        """
        added: list[Any] = list(self._backend.get_added_tokens_decoder().values())
        answer = {"role": "assistant", "content": "Yes."}
        sample = self.template.render([QUESTION, answer, QUESTION], None)
        for token in sorted(added, key=lambda token: -sample.count(token.content)):
            text: str = token.content
            if text not in sample:
                break
            loose = token.lstrip or token.single_word or token.normalized or text[0].isspace()
            if not loose and not any(_runs_into(other.content, text) for other in added):
                return text
        return None


class _Opening:
    """What is known of prompts that begin with one message and one list of tools."""

    head: Ids
    tail: Ids | None

    def __init__(self, first: Message, tools: Tools, length: int) -> None:
        self.first = first
        self.tools = tools
        self.length = length
        self.known: dict[tuple[str, str | None], list[tuple[Message, Ids | None]]] = {}


def _runs_into(other: str, marker: str) -> bool:
    """Whether a match of `other` could cover the start of a `marker`, from before it."""
    tails = (other[i:] for i in range(1, len(other)))
    return any(marker.startswith(tail) or tail.startswith(marker) for tail in tails)
