"""The path of every call: from history, through the policy, to the engine and the record."""

from collections.abc import Mapping

from rig.engines.base import Reply
from rig.engines.fixed import StandIns
from rig.meters.calls import Caller
from rig.policies.history import Action, Message, Tools
from rig.policies.spec import Policy
from rig.policies.view import View
from rig.tokens.tokenizer import Tokenizer


class Turns:
    """The turns of one attempt. Its salt keeps its cache apart from that of any other."""

    def __init__(
        self, policy: Policy, caller: Caller, tokenizer: Tokenizer, salt: str, preload: str = ""
    ) -> None:
        tokenizer.forget()
        self.view = View(policy, tokenizer.count, preload)
        self._caller = caller
        self._tokenizer = tokenizer
        self._salt = salt
        self._stand_ins = StandIns()

    def live(
        self, history: list[Message], actions: Mapping[int, Action], tools: Tools, max_tokens: int
    ) -> Reply:
        return self._caller.chat(self.view.of(history, actions), tools, max_tokens, self._salt)

    def fixed(
        self, history: list[Message], actions: Mapping[int, Action], tools: Tools, reply: Message
    ) -> Reply:
        prompt_ids = self._tokenizer.prompt_ids(self.view.of(history, actions), tools)
        reply_ids = self._tokenizer.reply_ids(reply, tools)
        sent = self._stand_ins.translate(prompt_ids)
        answer = self._caller.extend(sent, reply_ids, self._salt)
        self._stand_ins.remember(prompt_ids, reply_ids, sent, answer.token_ids)
        return answer
