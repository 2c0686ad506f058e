"""The path of every call: from the history, through the policy, to the sender."""

import re
from collections.abc import Callable, Iterator, Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from itertools import count, repeat

import numpy as np

from rig.calls.agent import Agent, Resumed
from rig.calls.expected import token_ids
from rig.calls.sender import Kind, Sender
from rig.calls.stand_ins import Disguise, StandIns
from rig.core.arrays import Ids
from rig.core.ids import digest, new_id
from rig.core.messages import Action, LastCall, Message, Request, Tools
from rig.core.terminal import plain
from rig.engines.base import ContextOverflow, Reply
from rig.policies.check import find_problem
from rig.policies.elsewhere import REPORT
from rig.policies.guard import Guard, OutOfTime
from rig.policies.history import Branch, Start
from rig.policies.spec import Policy, load_policy
from rig.policies.view import Recording, View, without_origin
from rig.record.views import Exchange
from rig.study.settings import AgentSettings
from rig.tokens.tokenizer import Tokenizer
from rig.wire.thinking import BoundThinking, without_reasoning

THINKING = re.compile(r"\A\s*<think>.*?(</think>|\Z)|\A.*?</think>", re.DOTALL)
NO_ANSWER = "the model gave no text in answer to a call of the policy's own"
HUNG = "the policy itself ran past agent.max_seconds, and the attempt was ended"
ANY_TOKEN = np.zeros(1, np.int32)  # a call writes at least one, and a last token is never cached
FILLERS = (" and", " the", " of", " to", " in", " or", " is", " it")  # none of them is a fact


def _path_only(name: str, text: str) -> str:
    """With fixed turns nobody reads a saved file, so only its path matters."""
    return f"/rig/{name}"


@dataclass
class _Shared:
    """What the conversations of one attempt have in common."""

    tokenizer: Tokenizer
    caps: AgentSettings
    before_call: Callable[[float | None], None]
    cache_kept: Iterator[bool]
    save_file: Callable[[str, str], str]
    disguise: Disguise | None
    salt: str
    stand_ins: dict[str, StandIns] = field(default_factory=dict)
    names: list[str] = field(default_factory=list)


class Conversation:
    """One growing history. Its salt keeps its attempt's cache apart from that of any other.

    It also provides what stands behind the methods of the policy's history.
    """

    def __init__(
        self,
        policy: Policy,
        sender: Sender,
        tokenizer: Tokenizer,
        salt: str,
        caps: AgentSettings = AgentSettings(),  # noqa: B008
        before_call: Callable[[float | None], None] = lambda _: None,
        cache_kept: Iterator[bool] | None = None,
        preload: str = "",
        save_file: Callable[[str, str], str] = _path_only,
        recording: Recording | None = None,
        disguise: Disguise | None = None,
    ) -> None:
        """`before_call` is given a recording's pause, and returns when the next call may be made.
        `cache_kept` says of each call whether it keeps the cache. If not, it and all later calls
        get a fresh salt."""
        self.exchanges: list[Exchange] = []
        self.flags: set[str] = set()
        self.family: list[Conversation] = []
        """The attempt's conversations. They share this list, the exchanges and the flags."""
        self.agent: Agent | None = None
        self.tokens, self.shorten = tokenizer.count, tokenizer.shorten
        kept = cache_kept or repeat(True)
        self._shared = _Shared(tokenizer, caps, before_call, kept, save_file, disguise, salt)
        self._begin(policy, sender, preload, recording)

    def _begin(
        self, policy: Policy, sender: Sender, preload: str, recording: Recording | None
    ) -> None:
        self.family.append(self)
        self._shared.names.append(sender.conversation)
        self.name = sender.conversation
        self.history: list[Message] = []
        self.actions: Mapping[int, Action] = {}
        self.answers: list[str] = []
        """What the policy's model calls and saved files gave it, in order."""
        self.told: list[LastCall | None] = []
        """What the policy was told before each of the agent's calls."""
        self.saved_files = 0
        self.tools: Tools = None
        """The agent's own, before the policy changes them."""
        self.started: dict[str, int] = {}
        """The conversations that its policy started, each with the length of its opening."""
        self._own = {self.name: 0}  # for each that is part of its history, where its turns went
        self.thinking = BoundThinking() if recording and recording.binds_thinking else None
        self.lost_thinking: set[str] = set()
        self._resumed = False
        self._tools: Tools = None
        self._sender = sender
        self._last: tuple[Reply, float] | None = None  # the agent's last call, and its end
        self.guard = Guard(self, self._shared.caps.max_seconds, told=(ValueError, ContextOverflow))
        self.policy, self.view = policy, View(policy, self, preload, recording, self.guard)

    def branch(
        self, name: str, policy: Policy | None = None, recording: Recording | None = None
    ) -> "Conversation":
        """A further conversation of the attempt, which has its own history and policy's state."""
        other = copy(self)
        other._begin(policy or self.policy, self._sender_for(name), "", recording)
        return other

    def _sender_for(self, name: str) -> Sender:
        return replace(self._sender, conversation=name, parent=self._sender.conversation)

    @property
    def own_exchanges(self) -> list[Exchange]:
        """Those of its own history, each in its place among the attempt's. The rest are blank."""
        own = [sent if sent.conversation in self._own else Exchange() for sent in self.exchanges]
        return [
            replace(sent, history=sent.history + shift)
            if sent.history and (shift := self._own[sent.conversation])
            else sent
            for sent in own
        ]

    @property
    def counted_calls(self) -> int:
        """Those that count against agent.max_calls: all but a policy's `ask`."""
        own = self.family[0].names
        return sum(c.kind == "agent" or c.conversation not in own for c in self._sender.calls)

    @property
    def names(self) -> set[str]:
        """It has several if its policy has begun new conversations."""
        return self._own.keys() - self.started.keys()

    def close(self) -> None:
        for each in self.family:
            each.guard.close()

    def live(
        self, history: list[Message], actions: Mapping[int, Action], tools: Tools, max_tokens: int
    ) -> Reply:
        """A call that the model answers."""
        sent = self._through_policy(history, actions, tools)
        answer = self._sender.chat(sent.prompt or [], sent.tools, max_tokens, sent.salt)
        sent.reply = answer.message
        return self._answered(answer)

    def fixed(
        self,
        history: list[Message],
        actions: Mapping[int, Action],
        tools: Tools,
        reply: Message | None,
        pause_s: float | None = None,
    ) -> Reply:
        """A call whose reply comes from a script or a recording."""
        sent = self._through_policy(history, actions, tools, pause_s)
        sent.reply = reply
        prompt_ids = self._shared.tokenizer.prompt_ids(sent.prompt or [], sent.tools)
        reply_ids = self._shared.tokenizer.reply_ids(reply, sent.tools) if reply else ANY_TOKEN
        answer = self._extend(prompt_ids, reply_ids if len(reply_ids) else ANY_TOKEN, sent.salt)
        return self._answered(answer)

    def as_recorded(self, request: Request) -> None:
        """A request of a log, which no policy touches."""
        self._begin_call(request.pause_s)
        self._tools = request.tools
        sent = self._note(request.messages, request.tools, request.reply)
        sent.salt += digest(request.salt) if request.salt else ""
        sent.prompt_ids, sent.output_ids = request.prompt_ids, request.output_ids
        sent.hashed = request.hashed
        prompt_ids, reply_ids = token_ids(sent, self._shared.tokenizer)
        known = bool(len(reply_ids))
        self._extend(prompt_ids, reply_ids if known else ANY_TOKEN, sent.salt, reply_known=known)

    def ask(self, messages: list[Message], max_tokens: int) -> str:
        if problem := find_problem(messages):
            raise ValueError(f"history.ask was given {problem}")
        if type(max_tokens) is not int or max_tokens < 1:
            raise ValueError("history.ask needs max_tokens, a whole number of at least 1")
        prompt = list(map(without_origin, messages))
        if self.thinking:
            prompt = without_reasoning(prompt, self.thinking.lost_in(prompt, self._tools))
        answer = self._ask_model if self._sender.source == "measured" else self._ask_filler
        self.answers.append(answer(prompt, max_tokens))
        return self.answers[-1]

    def _ask_model(self, prompt: list[Message], max_tokens: int) -> str:
        """A model that spends all the tokens on thinking is asked once more, with room to think."""
        for limit in (max_tokens, max_tokens + self._shared.caps.max_output_tokens):
            sent = self._note(prompt, self._tools)
            answer = self._sender.chat(prompt, sent.tools, limit, sent.salt, "policy")
            sent.reply = answer.message
            if (text := THINKING.sub("", answer.message["content"], count=1)).strip():
                return text
            if answer.finish_reason != "length":
                break
        self.flags.add(NO_ANSWER)
        return ""

    def _ask_filler(self, prompt: list[Message], max_tokens: int) -> str:
        # No two real answers are alike, so each begins with its own number, written in words.
        number = sum(call.kind == "policy" for call in self._sender.calls)
        lead = "".join(FILLERS[int(digit)] for digit in reversed(f"{number:o}"))
        encode = self._shared.tokenizer.encode
        filler = np.concatenate([encode(lead), np.resize(encode(FILLERS[0]), max_tokens)])[
            :max_tokens
        ]
        reply = {"role": "assistant", "content": self._shared.tokenizer.decode(filler.tolist())}
        sent = self._note(prompt, self._tools, reply)
        self._extend(
            self._shared.tokenizer.prompt_ids(prompt, self._tools), filler, sent.salt, "policy"
        )
        return reply["content"]

    def save(self, name: str, text: str) -> str:
        if not re.fullmatch(r"\w[\w.-]{0,99}", name):
            raise ValueError(f"history.save needs a plain file name, not {name!r}")
        self.saved_files += 1
        self.answers.append(self._shared.save_file(name, text))
        return self.answers[-1]

    def start(self, wanted: Start) -> Branch:
        if problem := find_problem(wanted.messages):
            raise ValueError(f"history.start was given {problem}")
        wanted = replace(wanted, messages=list(map(without_origin, wanted.messages)))
        other = self.branch(self._new_name(wanted.name), load_policy("eager"))
        other.tools = other._tools = self.tools
        self.started[other.name] = len(wanted.messages)
        branch = (
            self.agent.work(other, wanted) if self.agent else Branch(other.name, wanted.messages)
        )
        if wanted.report_tokens and not branch.report.strip():
            self._check_caps()
            asked = [*branch.messages, {"role": "user", "content": REPORT}]
            return replace(branch, report=other.ask(asked, wanted.report_tokens))
        size = self.tokens({"role": "user", "content": branch.report})
        if size > wanted.report_tokens:
            return replace(branch, report=self.shorten(branch.report, wanted.report_tokens / size))
        return branch

    def keep(self, branch: Branch) -> None:
        if not self.agent:
            raise ValueError("history.keep needs a conversation just started with copy=True")
        self.agent.keep(branch)
        self._own[branch.name] = len(self.history) - self.started[branch.name]
        self._resumed = True

    def _new_name(self, kind: str) -> str:
        names = self._shared.names
        names.append(next(n for i in count(1) if (n := f"{plain(kind)}-{i}") not in names))
        return names[-1]

    def _check_caps(self) -> None:
        if self.agent:
            self.agent.check_caps()

    def _answered(self, answer: Reply) -> Reply:
        self._last = answer, self._sender.engine.clock.now()
        return answer

    def _last_call(self) -> LastCall | None:
        if self._last is None:
            return None
        answer, end_s = self._last
        since_s = self._sender.engine.clock.now() - end_s
        return LastCall(answer.prompt_tokens, answer.cached_tokens, since_s)

    def _begin_call(self, pause_s: float | None) -> None:
        self._shared.before_call(pause_s)
        if not next(self._shared.cache_kept):
            self._shared.salt, self._shared.stand_ins = new_id(), {}

    def _through_policy(
        self,
        history: list[Message],
        actions: Mapping[int, Action],
        tools: Tools,
        pause_s: float | None = None,
    ) -> Exchange:
        self._begin_call(pause_s)
        self._check_caps()
        self.told.append(self._last_call())
        before = len(self.history)
        answered = before < len(history) and history[before]["role"] == "assistant"
        self.history, self.actions, self.tools = history, actions, tools
        self._tools = self._tools or tools  # a policy's own call keeps those of the last prompt
        try:
            prompt = self.view.of(history, actions, self.told[-1], tools)
        except OutOfTime:
            self.flags.add(HUNG)
            raise
        if self._resumed:
            self._resumed = False
            raise Resumed
        self._check_caps()
        if kind := self.view.extras.renamed:
            self._sender = self._sender_for(self._new_name(kind))
            self._own[self._sender.conversation] = 0
        self._tools, self._sender.mark = self.view.extras.tools, self.view.extras.mark
        if self.thinking and (lost := self.thinking.send(prompt, self._tools)):
            self.lost_thinking.update(prompt[i].get("reasoning") or "" for i in lost)
            prompt = without_reasoning(prompt, lost)
        sent = self._note(prompt, self._tools)
        sent.new, sent.history = len(history) - before - answered, len(history)
        return sent

    def _note(
        self, prompt: list[Message] | None, tools: Tools, reply: Message | None = None
    ) -> Exchange:
        salt, name = self._shared.salt, self._sender.conversation
        self.exchanges.append(Exchange(prompt, tools, reply, salt=salt, conversation=name))
        return self.exchanges[-1]

    def _extend(
        self, prompt: Ids, reply: Ids, salt: str, kind: Kind = "agent", reply_known: bool = True
    ) -> Reply:
        if self._shared.disguise:
            prompt = self._shared.disguise.apply(prompt, self._tools, self._shared.tokenizer)
        if self._sender.engine.writes_the_reply:
            return self._sender.extend(prompt, reply, salt, kind, reply_known)
        stand_ins = self._shared.stand_ins.setdefault(salt, StandIns())
        sent = stand_ins.translate(prompt)
        answer = self._sender.extend(sent, reply, salt, kind, reply_known)
        stand_ins.remember(prompt, reply, sent, answer.token_ids)
        return answer
