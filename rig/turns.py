"""The path of every call: from history, through the policy, to the engine and the record."""

import re
from collections.abc import Callable, Mapping

import numpy as np

from rig.engines.base import Reply
from rig.engines.fixed import StandIns
from rig.files import digest
from rig.meters.calls import Caller, new_id
from rig.policies.check import find_problem
from rig.policies.history import Action, Message, Tools
from rig.policies.spec import Policy
from rig.policies.view import View, without_origin
from rig.record.views import Seen
from rig.tokens.tokenizer import Ids, Tokenizer
from rig.traces.trace import Request

ANY_TOKEN = np.zeros(1, np.int32)  # a call writes at least one, and a last token is never cached
FILLER = " and"  # never a fact


class Turns:
    """The turns of one attempt. Its salt keeps its cache apart from that of any other.

    It also provides what stands behind the methods of the policy's history.
    """

    def __init__(
        self, policy: Policy, caller: Caller, tokenizer: Tokenizer, salt: str, preload: str = ""
    ) -> None:
        self.view = View(policy, self, preload)
        self.seen: list[Seen] = []
        self.history: list[Message] = []
        self.actions: Mapping[int, Action] = {}
        self.put: Callable[[str, str], str] = lambda name, text: f"/rig/{name}"
        """Writes a file for the agent. With fixed turns, only its path matters."""
        self.keeps_cache: Callable[[], bool] = lambda: True
        """Asked before each of the agent's calls. If not, all from then on have a fresh salt."""
        self.saved_files = 0
        self.tokens = tokenizer.count
        self.shorten = tokenizer.shorten
        self._tools: Tools = None
        self._caller = caller
        self._tokenizer = tokenizer
        self._salt = salt
        self._stand_ins: dict[str, StandIns] = {}

    def live(
        self, history: list[Message], actions: Mapping[int, Action], tools: Tools, max_tokens: int
    ) -> Reply:
        seen = self._look(history, actions, tools)
        answer = self._caller.chat(seen.prompt or [], tools, max_tokens, seen.salt)
        seen.reply = answer.message
        return answer

    def fixed(
        self,
        history: list[Message],
        actions: Mapping[int, Action],
        tools: Tools,
        reply: Message | None,
    ) -> Reply:
        seen = self._look(history, actions, tools)
        seen.reply = reply
        prompt_ids = self._tokenizer.prompt_ids(seen.prompt or [], tools)
        reply_ids = self._tokenizer.reply_ids(reply, tools) if reply else ANY_TOKEN
        return self._extend(prompt_ids, reply_ids if len(reply_ids) else ANY_TOKEN, seen.salt)

    def as_recorded(self, request: Request) -> None:
        """A request of a log, which no policy touches."""
        self._begin_call()
        salt = self._salt + (digest(request.salt) if request.salt else "")
        prompt, output = request.prompt_ids, request.output_ids
        self.seen.append(Seen(request.messages, request.tools, None, None, salt, prompt, output))
        if request.messages:
            prompt_ids = self._tokenizer.prompt_ids(request.messages, request.tools)
        else:
            prompt_ids = np.array(prompt, np.int32)
        self._caller.output_is_known = bool(output)
        self._extend(prompt_ids, np.array(output, np.int32) if output else ANY_TOKEN, salt)

    def ask(self, messages: list[Message], max_tokens: int) -> str:
        if problem := find_problem(messages):
            raise ValueError(f"history.ask was given {problem}")
        if type(max_tokens) is not int or max_tokens < 1:
            raise ValueError("history.ask needs max_tokens, a whole number of at least 1")
        prompt = list(map(without_origin, messages))
        self.seen.append(seen := Seen(prompt, self._tools, salt=self._salt))
        self._caller.for_policy = True
        try:
            if self._caller.source == "measured":
                seen.reply = self._caller.chat(prompt, seen.tools, max_tokens, seen.salt).message
            else:
                filler = np.resize(self._tokenizer.encode(FILLER), max_tokens)
                text = self._tokenizer.decode(filler.tolist())
                seen.reply = {"role": "assistant", "content": text}
                self._extend(self._tokenizer.prompt_ids(prompt, seen.tools), filler, seen.salt)
        finally:
            self._caller.for_policy = False
        return str(seen.reply["content"])

    def save(self, name: str, text: str) -> str:
        if not re.fullmatch(r"\w[\w.-]{0,99}", name):
            raise ValueError(f"history.save needs a plain file name, not {name!r}")
        self.saved_files += 1
        return self.put(name, text)

    def _begin_call(self) -> None:
        if not self.keeps_cache():
            self._salt, self._stand_ins = new_id(), {}

    def _look(self, history: list[Message], actions: Mapping[int, Action], tools: Tools) -> Seen:
        self._begin_call()
        before = len(self.history)
        answered = before < len(history) and history[before]["role"] == "assistant"
        self.history, self.actions, self._tools = history, actions, tools
        prompt = self.view.of(history, actions)
        new = len(history) - before - answered
        self.seen.append(Seen(prompt, tools, None, new, self._salt, history=len(history)))
        return self.seen[-1]

    def _extend(self, prompt: Ids, reply: Ids, salt: str) -> Reply:
        if self._caller.engine.writes_the_reply:
            return self._caller.extend(prompt, reply, salt)
        stand_ins = self._stand_ins.setdefault(salt, StandIns())
        sent = stand_ins.translate(prompt)
        answer = self._caller.extend(sent, reply, salt)
        stand_ins.remember(prompt, reply, sent, answer.token_ids)
        return answer
