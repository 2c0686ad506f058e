"""The path of every call: from the history, through the policy, to the sender."""

import re
from collections.abc import Callable, Iterator, Mapping
from itertools import repeat

import numpy as np

from rig.calls.sender import Kind, Sender
from rig.calls.stand_ins import StandIns
from rig.core.arrays import Ids
from rig.core.ids import digest, new_id
from rig.core.messages import Action, Message, Request, Tools
from rig.engines.base import Reply
from rig.policies.check import find_problem
from rig.policies.spec import Policy
from rig.policies.view import Recording, View, without_origin
from rig.record.views import Exchange
from rig.tokens.tokenizer import Tokenizer

ANY_TOKEN = np.zeros(1, np.int32)  # a call writes at least one, and a last token is never cached
FILLER = " and"  # a word that the count of forgotten facts ignores


def _path_only(name: str, text: str) -> str:
    """With fixed turns nobody reads a saved file, so only its path matters."""
    return f"/rig/{name}"


class Conversation:
    """One growing history. Its salt keeps its cache apart from that of any other.

    It also provides what stands behind the methods of the policy's history.
    """

    def __init__(
        self,
        policy: Policy,
        sender: Sender,
        tokenizer: Tokenizer,
        salt: str,
        before_call: Callable[[], None] = lambda: None,
        cache_kept: Iterator[bool] | None = None,
        preload: str = "",
        save_file: Callable[[str, str], str] = _path_only,
        recording: Recording | None = None,
    ) -> None:
        """`before_call` returns when the next call may be made. `cache_kept` says of each call
        whether it keeps the cache. If not, it and all later calls get a fresh salt."""
        self.view = View(policy, self, preload, recording)
        self.exchanges: list[Exchange] = []
        self.history: list[Message] = []
        self.actions: Mapping[int, Action] = {}
        self.saved_files = 0
        self.tokens = tokenizer.count
        self.shorten = tokenizer.shorten
        self._tools: Tools = None
        self._sender = sender
        self._tokenizer = tokenizer
        self._salt = salt
        self._before_call = before_call
        self._cache_kept = cache_kept or repeat(True)
        self._save_file = save_file
        self._stand_ins: dict[str, StandIns] = {}

    def live(
        self, history: list[Message], actions: Mapping[int, Action], tools: Tools, max_tokens: int
    ) -> Reply:
        """A call that the model answers."""
        sent = self._through_policy(history, actions, tools)
        answer = self._sender.chat(sent.prompt or [], tools, max_tokens, sent.salt)
        sent.reply = answer.message
        return answer

    def fixed(
        self,
        history: list[Message],
        actions: Mapping[int, Action],
        tools: Tools,
        reply: Message | None,
    ) -> Reply:
        """A call whose reply comes from a script or a recording."""
        sent = self._through_policy(history, actions, tools)
        sent.reply = reply
        prompt_ids = self._tokenizer.prompt_ids(sent.prompt or [], tools)
        reply_ids = self._tokenizer.reply_ids(reply, tools) if reply else ANY_TOKEN
        return self._extend(prompt_ids, reply_ids if len(reply_ids) else ANY_TOKEN, sent.salt)

    def as_recorded(self, request: Request) -> None:
        """A request of a log, which no policy touches."""
        self._begin_call()
        salt = self._salt + (digest(request.salt) if request.salt else "")
        prompt, output = request.prompt_ids, request.output_ids
        self.exchanges.append(
            Exchange(request.messages, request.tools, None, None, salt, prompt, output)
        )
        if request.messages:
            prompt_ids = self._tokenizer.prompt_ids(request.messages, request.tools)
        else:
            prompt_ids = np.array(prompt, np.int32)
        reply_ids = np.array(output, np.int32) if output else ANY_TOKEN
        self._extend(prompt_ids, reply_ids, salt, reply_known=bool(output))

    def ask(self, messages: list[Message], max_tokens: int) -> str:
        if problem := find_problem(messages):
            raise ValueError(f"history.ask was given {problem}")
        if type(max_tokens) is not int or max_tokens < 1:
            raise ValueError("history.ask needs max_tokens, a whole number of at least 1")
        prompt = list(map(without_origin, messages))
        self.exchanges.append(sent := Exchange(prompt, self._tools, salt=self._salt))
        if self._sender.source == "measured":
            sent.reply = self._sender.chat(
                prompt, sent.tools, max_tokens, sent.salt, "policy"
            ).message
        else:
            filler = np.resize(self._tokenizer.encode(FILLER), max_tokens)
            sent.reply = {"role": "assistant", "content": self._tokenizer.decode(filler.tolist())}
            self._extend(
                self._tokenizer.prompt_ids(prompt, sent.tools), filler, sent.salt, "policy"
            )
        return str(sent.reply["content"])

    def save(self, name: str, text: str) -> str:
        if not re.fullmatch(r"\w[\w.-]{0,99}", name):
            raise ValueError(f"history.save needs a plain file name, not {name!r}")
        self.saved_files += 1
        return self._save_file(name, text)

    def _begin_call(self) -> None:
        self._before_call()
        if not next(self._cache_kept):
            self._salt, self._stand_ins = new_id(), {}

    def _through_policy(
        self, history: list[Message], actions: Mapping[int, Action], tools: Tools
    ) -> Exchange:
        self._begin_call()
        before = len(self.history)
        answered = before < len(history) and history[before]["role"] == "assistant"
        self.history, self.actions, self._tools = history, actions, tools
        prompt = self.view.of(history, actions)
        new = len(history) - before - answered
        self.exchanges.append(Exchange(prompt, tools, None, new, self._salt, history=len(history)))
        return self.exchanges[-1]

    def _extend(
        self, prompt: Ids, reply: Ids, salt: str, kind: Kind = "agent", reply_known: bool = True
    ) -> Reply:
        if self._sender.engine.writes_the_reply:
            return self._sender.extend(prompt, reply, salt, kind, reply_known)
        stand_ins = self._stand_ins.setdefault(salt, StandIns())
        sent = stand_ins.translate(prompt)
        answer = self._sender.extend(sent, reply, salt, kind, reply_known)
        stand_ins.remember(prompt, reply, sent, answer.token_ids)
        return answer
