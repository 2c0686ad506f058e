"""Tokenizes prompts that repeat most of their text, with work only for the text that is new."""

import json
import re
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import accumulate, chain
from typing import Any, NamedTuple, cast

import numpy as np
import tokenizers

from rig.core.arrays import Ids, Joined
from rig.core.errors import BadInput
from rig.core.files import read_text
from rig.core.hub import known_config
from rig.core.ids import digest
from rig.core.messages import Exchange, Message, Tools, copy_message, same_start
from rig.settings.study import NO_MODEL, Study
from rig.tokens.convert import converted
from rig.tokens.template import ChatTemplate

Key = tuple[str, str | None]
SHORT_CHARS = 500  # not worth waking the tokenizer's threads for
PART_CHARS = 200_000  # the library needs some 150 bytes for each character that it is given
CONTEXT_CHARS = 1000
QUESTION: Message = {"role": "user", "content": "Go on."}


class Tokenizer:
    """Gives exactly the ids of rendering and tokenizing each prompt in full. A message that it has
    been given must not be changed in place.

    A tokenizer cuts text at special tokens before it does anything else, so the stretches between
    them are tokenized once each. With a separable template, messages are rendered once each too.
    """

    def __init__(self, study: Study) -> None:
        self._study = study
        self.keeps_thinking = bool(study.protocol.bound_thinking)
        """The template stands in for that of a model which is shown all its earlier thinking."""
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
        return _built(self._data["tokenizer"])

    @cached_property
    def template(self) -> ChatTemplate:
        study = self._study
        source = (
            read_text(study.chat_template) if study.chat_template else self._data["chat_template"]
        )
        if not isinstance(source, str):
            lack = "several chat templates" if source else "no chat template"
            raise BadInput(f"'{study.model}' has {lack}. Give one with --chat-template.")
        variables = self._data["special_tokens"] | study.chat_template_kwargs
        return ChatTemplate(source, variables, self.keeps_thinking)

    @property
    def end_id(self) -> int | None:
        return cast(int | None, self._data["end_id"])

    @property
    def marker_id(self) -> int | None:
        if self._study.model == NO_MODEL or not self.marker:
            return None
        return int(self._backend.token_to_id(self.marker))

    @cached_property
    def vocabulary_size(self) -> int:
        return 2**31 if self._study.model == NO_MODEL else int(self._backend.get_vocab_size())

    @property
    def model_config(self) -> dict[str, Any]:
        """With the defaults of its kind of model filled in. Empty if there is none."""
        study = self._study
        if study.model == NO_MODEL:
            return {}
        own = study.tokenizer and known_config(study.model, study.revision)
        return cast(dict[str, Any], own or self._data["config"])

    @property
    def fingerprint(self) -> str | None:
        if self._study.model == NO_MODEL:
            return None
        return digest([self.template.source, self._data["vocabulary"]])

    def forget(self) -> None:
        """Drop the remembered text, which bounds memory and gives each attempt the same start."""
        self._stretches: dict[str, Ids] = {}
        self._opening: _Opening | None = None
        self._joined = Joined()
        self._replies: dict[Key, tuple[Message, Tools, Ids]] = {}
        self._shortened: dict[tuple[str, float], str] = {}

    def fresh(self) -> "Tokenizer":
        """The same tokenizer with a memory of its own, for one attempt or one thread."""
        other = copy(self)
        other.forget()
        return other

    def encode(self, text: str) -> Ids:
        if text not in self._stretches:
            self._encode_all([text])
        return self._stretches[text]

    def _encode_all(self, texts: list[str]) -> None:
        if not (texts := [text for text in set(texts) if text not in self._stretches]):
            return
        for text in [text for text in texts if len(text) > PART_CHARS]:
            texts.remove(text)
            self._stretches[text] = _in_parts(text, self._ids)
        # A lone surrogate, which JSON can hold, is no character to a tokenizer.
        whole = [text.encode(errors="replace").decode() for text in texts]
        if sum(map(len, whole)) < SHORT_CHARS:
            encodings = [self._backend.encode(text, add_special_tokens=False) for text in whole]
        else:
            encodings = self._backend.encode_batch_fast(whole, add_special_tokens=False)
        for text, encoding in zip(texts, encodings, strict=True):
            self._stretches[text] = np.array(encoding.ids, np.int32)

    def _ids(self, text: str) -> list[int]:
        whole = text.encode(errors="replace").decode()
        return list(self._backend.encode_batch_fast([whole], add_special_tokens=False)[0].ids)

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
        if self.template.separable and (parts := self._by_message(messages, tools)):
            return self._joined.of(parts)
        return np.frombuffer(self._by_stretch([self.template.render(messages, tools)])[0], np.int32)

    def message_starts(self, messages: list[Message], tools: Tools) -> list[int] | None:
        """The token at which each message starts, if the template renders each by itself."""
        parts = self._by_message(messages, tools) if self.template.separable else None
        return [end // 4 for end in accumulate(map(len, parts[:-2]), initial=0)] if parts else None

    def ids_of(self, sent: Exchange) -> tuple[Ids, Ids]:
        """A request's prompt and its reply."""
        if hashed := sent.hashed:  # a block's number stands for each of its tokens. 0 is a reply's
            numbers = np.array(hashed["blocks"], np.int32) % (self.vocabulary_size - 1) + 1
            prompt = np.repeat(numbers, hashed["size"])[: hashed["prompt_tokens"]]
            return prompt, np.zeros(hashed["output_tokens"], np.int32)
        reply = np.array(sent.output_ids or [], np.int32)
        if not sent.prompt:
            return np.array(sent.prompt_ids, np.int32), reply
        prompt = self.prompt_ids(sent.prompt, sent.tools)
        return prompt, self.reply_ids(sent.reply, sent.tools) if sent.reply else reply

    def reply_ids(self, reply: Message, tools: Tools) -> Ids:
        """The tokens that a model would write to give this reply, its end token included."""
        known = self._replies.get(key := _key(reply))
        if not known or known[:2] != (reply, tools):
            known = self._replies[key] = copy_message(reply), tools, self._written(reply, tools)
        return known[2]

    def _written(self, reply: Message, tools: Tools) -> Ids:
        """Those that follow the prompt in the history. Where none do exactly, those of its text."""
        opening = self._opening
        if opening and opening.tail and opening.tools_text == json.dumps(tools):
            piece = opening.find(reply)
            if piece and piece.ids:
                return self._behind(opening.tail_text, opening.tail, piece.text, piece.ids)
        before = self.template.render([QUESTION], tools)
        after = self.template.render([QUESTION, reply], tools, open_reply=False)
        before_ids, after_ids = self._by_stretch([before, after])
        return self._behind(before, before_ids, after, after_ids)

    def _behind(self, before: str, before_ids: bytes, after: str, after_ids: bytes) -> Ids:
        ids = np.frombuffer(after_ids, np.int32)[len(before_ids) // 4 :]
        spaces = after[len(after.rstrip()) :]
        if after.startswith(before) and after_ids.startswith(before_ids):
            for end in range(len(ids), max(0, len(ids) - len(spaces) - 1), -1):
                if self.decode(ids[end:].tolist()) == spaces:
                    return ids[:end]
        while not after.startswith(before):  # the prompt may open a thought that `after` lacks
            before = before[:-1]
        return self.encode(after[len(before) :].rstrip())

    def _cut(self, text: str) -> list[str]:
        if not self.marker:
            return [text]
        first, *rest = text.split(self.marker)
        return [first, *(self.marker + stretch for stretch in rest)]

    def _by_stretch(self, texts: list[str]) -> list[bytes]:
        """The ids of each text, as bytes, which are the quickest to join."""
        cuts = list(map(self._cut, texts))
        self._encode_all([stretch for stretches in cuts for stretch in stretches])
        return [b"".join([self._stretches[each].data for each in stretches]) for stretches in cuts]

    def _by_message(self, messages: list[Message], tools: Tools) -> list[bytes] | None:
        """The prompt in parts, or None if one of them does not start where text can be cut."""
        opening, tools_text = self._opening, json.dumps(tools) if tools else "null"
        if opening is None or (opening.first, opening.tools_text) != (messages[0], tools_text):
            if not (texts := self.template.pieces(messages[:1], tools)):
                return None
            head, tail = self._by_stretch(texts)
            tail_ids = tail if self._at_cut(texts[1]) else None
            opening = _Opening(copy_message(messages[0]), tools_text, head, texts[1], tail_ids)
            self._opening = opening
        # Most messages are where they were in the last prompt. Of the rest, most have been seen.
        kept = same_start(rest := messages[1:], opening.last_messages)
        new = [message for message in rest[kept:] if opening.find(message) is None]
        if new:
            if not (texts := self.template.pieces([opening.first, *new], tools)):
                return None
            for message, text, ids in zip(
                new, texts[1:], self._by_stretch(texts[1:-1]), strict=False
            ):
                piece = _Piece(copy_message(message), text, ids if self._at_cut(text) else None)
                opening.known.setdefault(_key(message), []).append(piece)
        pieces = cast(list[_Piece], list(map(opening.find, rest[kept:])))
        if opening.tail is None or any(piece.ids is None for piece in pieces):
            return None
        opening.last_messages[kept:] = rest[kept:]
        opening.last_ids[kept:] = [piece.ids for piece in pieces]
        return [opening.head, *opening.last_ids, opening.tail]

    def _at_cut(self, text: str) -> bool:
        return not text or bool(self.marker and text.startswith(self.marker))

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


_built = lru_cache(maxsize=1)(tokenizers.Tokenizer.from_str)


class _Piece(NamedTuple):
    message: Message
    text: str
    ids: bytes | None


@dataclass
class _Opening:
    """What is known of prompts that begin with one message and one list of tools."""

    first: Message
    tools_text: str
    head: bytes
    tail_text: str
    tail: bytes | None
    known: dict[Key, list[_Piece]] = field(default_factory=dict)
    last_messages: list[Any] = field(default_factory=list)
    last_ids: list[Any] = field(default_factory=list)

    def find(self, message: Message) -> _Piece | None:
        for piece in self.known.get(_key(message), ()):
            if piece.message == message:
                return piece
        return None


def _key(message: Message) -> Key:
    calls = message.get("tool_calls")
    return message["content"], calls[0]["id"] if calls else message.get("tool_call_id")


def _runs_into(other: str, marker: str) -> bool:
    """Whether a match of `other` could cover the start of a `marker`, from before it."""
    tails = (other[i:] for i in range(1, len(other)))
    return any(marker.startswith(tail) or tail.startswith(marker) for tail in tails)


def _in_parts(text: str, encode: Callable[[str], list[int]]) -> Ids:
    """A long text's ids. It is cut where the text behind the cut changes no token before it, and
    each part is tokenized behind the end of the one before, as it would be in the whole."""

    def is_clean(cut: int) -> bool:
        before = encode(text[cut - CONTEXT_CHARS : cut])
        return encode(text[cut - CONTEXT_CHARS : cut + CONTEXT_CHARS])[: len(before)] == before

    parts, start = [], 0
    while start < len(text):
        end = start + PART_CHARS
        gaps = (end + gap.start() for gap in re.finditer(r"(?<=\w)\W", text[end : end + 5000]))
        end = next(filter(is_clean, chain(gaps, range(end, end + 64))), end)
        lead = text[max(0, start - CONTEXT_CHARS) : start]
        parts.append(np.array(encode(lead + text[start:end])[len(encode(lead)) :], np.int32))
        start = end
    return np.concatenate(parts)
