"""The path of every call: from history, through the policy, to the engine and the record."""

from collections.abc import Mapping

import numpy as np

from rig.engines.base import Reply
from rig.engines.fixed import StandIns
from rig.files import digest
from rig.meters.calls import Caller
from rig.policies.history import Action, Message, Tools
from rig.policies.spec import Policy
from rig.policies.view import View
from rig.record.views import Seen
from rig.tokens.tokenizer import Ids, Tokenizer
from rig.traces.trace import Request

ANY_TOKEN = np.zeros(1, np.int32)  # a call writes at least one, and a last token is never cached


class Turns:
    """The turns of one attempt. Its salt keeps its cache apart from that of any other."""

    def __init__(
        self, policy: Policy, caller: Caller, tokenizer: Tokenizer, salt: str, preload: str = ""
    ) -> None:
        self.view = View(policy, tokenizer.count, preload)
        self.seen: list[Seen] = []
        self._caller = caller
        self._tokenizer = tokenizer
        self._salt = salt
        self._stand_ins: dict[str, StandIns] = {}
        self._length = 0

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
        salt = self._salt + (digest(request.salt) if request.salt else "")
        prompt, output = request.prompt_ids, request.output_ids
        self.seen.append(Seen(request.messages, request.tools, None, None, salt, prompt, output))
        if request.messages:
            prompt_ids = self._tokenizer.prompt_ids(request.messages, request.tools)
        else:
            prompt_ids = np.array(prompt, np.int32)
        self._caller.output_is_known = bool(output)
        self._extend(prompt_ids, np.array(output, np.int32) if output else ANY_TOKEN, salt)

    def _look(self, history: list[Message], actions: Mapping[int, Action], tools: Tools) -> Seen:
        answered = self._length < len(history) and history[self._length]["role"] == "assistant"
        new, self._length = len(history) - self._length - answered, len(history)
        self.seen.append(Seen(self.view.of(history, actions), tools, None, new, self._salt))
        return self.seen[-1]

    def _extend(self, prompt: Ids, reply: Ids, salt: str) -> Reply:
        if self._caller.engine.writes_the_reply:
            return self._caller.extend(prompt, reply, salt)
        stand_ins = self._stand_ins.setdefault(salt, StandIns())
        sent = stand_ins.translate(prompt)
        answer = self._caller.extend(sent, reply, salt)
        stand_ins.remember(prompt, reply, sent, answer.token_ids)
        return answer
