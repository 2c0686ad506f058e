"""What a live agent would do again under a policy. docs/method.md has the model, and its score.

The recorded turns are played once more. Where the agent typed a fact that its prompt lacks, it
first rereads the output that held it. Both passes are counted at four characters a token, since
only their ratio is used: it is applied to the attempt's exact figures on any cache.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import accumulate, islice

from rig.core.errors import RigError
from rig.core.ids import digest
from rig.core.messages import Action, Exchange, Message, rough_tokens, same_start
from rig.measure.call.conversation import Conversation
from rig.measure.review.forgetting import Facts
from rig.policies.foresight import ProviderForesight
from rig.policies.rough_services import RoughServices
from rig.policies.via import via
from rig.policies.view import View, without_origin
from rig.tokens.tokenizer import Tokenizer
from rig.wire.thinking import BoundThinking

SUMMARY_KEEPS = 0.5  # of the facts. Filler stands in for its text, and holds none
PLAN = 3  # the latest replies, whose reasoning the next one builds on


class _Services(RoughServices):
    """They call no model and write no file."""

    def __init__(self, tokenizer: Tokenizer, exchanges: list[Exchange]) -> None:
        self._tokenizer, self._exchanges = tokenizer, exchanges
        self.paths: dict[str, str] = {}
        self.summarized = False

    def tokens(self, message: Message) -> int:
        return self._tokenizer.count(message)

    def shorten(self, text: str, share: float) -> str:
        return self._tokenizer.shorten(text, share)

    def ask(self, messages: list[Message], max_tokens: int) -> str:
        text, self.summarized = f"{len(self._exchanges):o}" + " and" * (max_tokens - 1), True
        prompt = list(map(without_origin, messages))
        self._exchanges.append(Exchange(prompt, reply={"role": "assistant", "content": text}))
        return text

    def save(self, name: str, text: str) -> str:
        self.paths[text] = f"/rig/{name}"
        return self.paths[text]


class _Again:
    """A conversation in which the agent goes back for what it lacks."""

    def __init__(self, first: Conversation, facts: Facts) -> None:
        self._first, self._facts = first, facts
        self._history: list[Message] = []
        self._actions: dict[int, Action] = {}
        self.exchanges: list[Exchange] = []
        self._services = _Services(first.shared.tokenizer, self.exchanges)
        seconds = first.shared.caps.max_seconds
        self.view = View(first.view.policy, self._services, first.view.preload, None, seconds)
        self.view.foresight = new = first.shared.foresight()
        if isinstance(old := first.view.foresight, ProviderForesight):
            assert isinstance(new, ProviderForesight)
            new.rules, new.prices = old.rules, old.prices
        self._thinking = BoundThinking() if first.thinking else None

    def play(self) -> None:
        first, uses, read = self._first, defaultdict(list), 0
        for fact, source, turn in self._facts.uses:
            uses[turn].append((fact, source))
        for turn, sent in enumerate(each for each in first.own_exchanges if each.history):
            for i in range(read, read := sent.history or 0):
                self._add(first.history[i], first.actions.get(i))
            call = self._call(turn)
            lacking = self._facts.lacking(call.prompt or [], [fact for fact, _ in uses[turn]])
            if self._services.summarized:
                lacking = {fact for fact in lacking if _luck(fact) >= SUMMARY_KEEPS}
            if sources := sorted({source for fact, source in uses[turn] if fact in lacking}):
                call.reply = self._read_again(sources)
                call = self._call(None)
            call.reply = sent.reply

    def _add(self, message: Message, action: Action | None = None) -> None:
        if action:
            self._actions[len(self._history)] = action
        self._history.append(message)

    def _call(self, turn: int | None) -> Exchange:
        told = None if turn is None else self._first.last_calls[turn]
        prompt = self.view.of(list(self._history), self._actions, told, self._first.tools)
        if self._thinking:
            prompt = self._thinking.stripped(prompt, self.view.extras.tools)
        self.exchanges.append(Exchange(prompt, history=len(self._history)))
        return self.exchanges[-1]

    def _read_again(self, sources: list[int]) -> Message:
        """One reply asks for them all, in as many words as it first took."""
        history, calls, outputs = self._first.history, [], []
        for source in sources:
            output, action = history[source], self._first.actions[source]
            if path := self._services.paths.get(action.output):
                action = Action(f"cat {path}", 0, action.output)
            if output["role"] == "tool":
                name = f"again-{len(self._history)}-{source}"
                function = {"name": action.tool, "arguments": json.dumps(dict(action.arguments))}
                calls.append({"id": name, "type": "function", "function": function})
                output = output | {"tool_call_id": name}
            outputs.append((output, action))
        asked = next(_replies(history[: sources[0]]), {"role": "assistant", "content": ""})
        self._add(reply := {**asked, "tool_calls": calls} if calls else _without_calls(asked))
        for output, action in sorted(outputs, key=lambda each: each[0]["role"] != "tool"):
            self._add(output, action)
        return reply


def redo(conversation: Conversation, facts: Facts, lost: bool) -> Counter[str] | None:
    """The plain counts on fixed turns, and under `again_` those with the work that is redone.
    None if the policy cannot be played on other turns than the recorded ones."""
    names = {*conversation.parts, *conversation.started}
    fixed = [sent for sent in conversation.shared.exchanges if sent.conversation in names]
    counts = again = _counted(fixed)
    if lost:
        if any(link.function is via for link in conversation.view.links):
            return None
        second = _Again(conversation, facts)
        try:
            second.play()
        except RigError:
            return None
        finally:
            second.view.guard.close()
        again = _counted(second.exchanges)
    found = counts + Counter({f"again_{key}": value for key, value in again.items()})
    found["again_output"] += round(_cut_from_plans(conversation))
    return found


def _cut_from_plans(conversation: Conversation) -> float:
    """The tokens of reasoning that the agent must write again, since it no longer sees them."""

    def plan(messages: list[Message]) -> int:
        return sum(map(rough_tokens, islice(_replies(messages), PLAN)))

    calls = (sent for sent in conversation.own_exchanges if sent.history)
    cuts = (plan(conversation.history[: s.history]) - plan(s.prompt or []) for s in calls)
    return sum(max(0, cut) for cut in cuts) / PLAN


def _counted(exchanges: Iterable[Exchange]) -> Counter[str]:
    """In a cache that holds the last call, message by message."""
    counts, held, ends = Counter[str](), list[Message](), [0]
    for sent in (sent for sent in exchanges if sent.prompt):
        prompt = sent.prompt or []
        whole, kept = [*prompt, *filter(None, [sent.reply])], same_start(prompt, held)
        now = ends[:kept] + list(accumulate(map(rough_tokens, whole[kept:]), initial=ends[kept]))
        size = now[len(prompt)]
        counts.update(cached=now[kept], uncached=size - now[kept], output=now[-1] - size)
        if sent.history:  # and not a call of the policy's own
            held, ends = whole, now
            counts["calls"] += 1
    return counts


def _replies(messages: list[Message]) -> Iterator[Message]:
    """The latest first."""
    return (message for message in reversed(messages) if message["role"] == "assistant")


def _without_calls(reply: Message) -> Message:
    return {key: value for key, value in reply.items() if key != "tool_calls"}


def _luck(fact: str) -> float:
    return int(digest(fact), 16) / 16**16
