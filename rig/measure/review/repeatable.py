"""Whether a user's policy gives the same prompts when it is given the same histories again."""

from rig.core.errors import RigError
from rig.core.messages import Message
from rig.measure.call.conversation import Conversation
from rig.policies.history import Branch, Start
from rig.policies.view import View
from rig.wire.thinking import BoundThinking

UNREPEATABLE = (
    "the policy gave other prompts when it was run again on the same history. It is random, or "
    "keeps state outside history.state, so a second run or a resumed one gives other counts"
)


class _SameAnswers:
    """Services that call no model and write no file, but answer as the real ones did."""

    def __init__(self, conversation: Conversation) -> None:
        tokenizer = conversation.shared.tokenizer
        self.tokens, self.shorten = tokenizer.count, tokenizer.shorten
        self._answers = iter(conversation.answers)

    def ask(self, messages: list[Message], max_tokens: int) -> str:
        return next(self._answers)

    def save(self, name: str, text: str) -> str:
        return next(self._answers)

    def start(self, wanted: Start) -> Branch:
        raise StopIteration

    def keep(self, branch: Branch) -> None:
        raise StopIteration


def is_repeatable(conversation: Conversation, max_seconds: float) -> bool:
    if conversation.started or conversation.view.extras.offers:
        return True  # it depends on what happened outside its history, which cannot be played again
    first, services = conversation.view, _SameAnswers(conversation)
    view = View(first.policy, services, first.preload, None, max_seconds, (StopIteration,))
    view.has_agent = conversation.view.has_agent
    thinking = BoundThinking()
    try:
        turns = (sent for sent in conversation.own_exchanges if sent.history)
        for sent, last_call in zip(turns, conversation.last_calls, strict=False):
            length = sent.history or 0
            actions = {i: action for i, action in conversation.actions.items() if i < length}
            prompt = view.of(conversation.history[:length], actions, last_call, conversation.tools)
            if conversation.thinking:
                prompt = thinking.stripped(prompt, view.extras.tools)
            if prompt != sent.prompt:
                return False
    except RigError:
        return False
    finally:
        view.guard.close()
    return True
