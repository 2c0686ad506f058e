"""Applies a policy call after call, and checks what it returns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from rig.core.errors import BadInput, RigError
from rig.core.messages import Action, LastCall, Message, Tools, copy_message, same_start
from rig.policies.check import find_problem, find_tools_problem, only_text_differs
from rig.policies.foresight import Cache, Foresight, Outlook, ProviderForesight
from rig.policies.guard import Guard
from rig.policies.history import Extras, History, Services
from rig.policies.offers import answer_of
from rig.policies.spec import Link, Policy, failure
from rig.policies.thrifty import hindsight
from rig.policies.via import via
from rig.settings.study import AgentSettings

ORIGIN = "_origin"  # follows a message down a chain, and never reaches the model


class PolicyFailed(BadInput):
    """It raised an exception, or returned what cannot be sent."""


class Recording(NamedTuple):
    """A whole attempt, known beforehand."""

    messages: list[Message]
    actions: Mapping[int, Action]
    lengths: list[int]
    """How many of the messages each call sees."""
    replies: Sequence[Message | None] = ()
    binds_thinking: bool = False


class View:
    """What the model sees during one attempt, whose history only grows. It hosts the policy, in a
    study, the proxy and a user's own program alike."""

    def __init__(
        self,
        policy: Policy,
        services: Services,
        preload: str = "",
        recording: Recording | None = None,
        seconds: float = AgentSettings().max_seconds,
        policys_errors: tuple[type[Exception], ...] = (ValueError,),
    ) -> None:
        """A policy may not know the future. Only `hindsight` and `via` get the `recording`.
        A user's file is stopped after `seconds` in all, and may catch the `policys_errors`."""
        self.policy, self.has_agent = policy, False
        self.extras = Extras()
        """Those of the latest call."""
        self.preload = preload
        self.states: list[dict[Any, Any]] = [{} for _ in policy.links]
        self.changed_prompts = 0
        self.foresight: Foresight = ProviderForesight(services.tokens)
        self.foreseen: list[Outlook] = []
        """All that a user's policy has been told by it."""
        self.guard = Guard(services, seconds, policys_errors)
        self._guarded = any(link.load for link in policy.links)
        # A user's file is run anew, so that its globals carry nothing over from another attempt.
        self.links = [
            replace(k, function=self.guard.call(k.load)) if k.load else k for k in policy.links
        ]
        if recording and [link.function for link in self.links] == [hindsight]:
            whole = History(recording.messages, recording.actions, services, {})
            self.states[0]["recording"] = whole, recording.lengths
        for link, state in zip(self.links, self.states, strict=True):
            if recording and link.function is via:
                state["replies"] = list(recording.replies)
        self._services: Services = self.guard if self._guarded else services
        self._built_in = policy.built_in
        self._copies: list[Message] = []
        self._shown: list[Message] = []
        self._length = 0

    def of(
        self,
        messages: list[Message],
        actions: Mapping[int, Action],
        last_call: LastCall | None = None,
        tools: Tools = None,
    ) -> list[Message]:
        if self._shown and self.policy.sees_cache:
            new = messages[self._length : self._length + 1]
            reply = next((message for message in new if message["role"] == "assistant"), None)
            ago_s = last_call.seconds_since if last_call else 0
            self.foresight.went(self._shown, self.extras.tools, reply, ago_s)
        self._last_call, self.extras, self._length = last_call, Extras(tools), len(messages)
        shown = (self._chained if self.links[1:] else self._single)(messages, actions)
        self._shown = shown = self._accepted(shown, messages)
        if self.extras.tools is not tools and (problem := find_tools_problem(self.extras.tools)):
            raise PolicyFailed(f"the policy at {self.links[-1].place} set tools to {problem}.")
        self.changed_prompts += shown != messages or self.extras.tools != tools
        return shown

    def run_tool(self, name: str, arguments: str) -> str:
        """Answer the model's call of a tool that a policy offered."""
        function = self.extras.offers[name]
        return str(self._run(Path(function.__code__.co_filename), answer_of, function, arguments))

    def _single(self, messages: list[Message], actions: Mapping[int, Action]) -> Any:
        given = messages
        if not self._built_in:  # the copies serve from call to call, until it changes one in place
            del self._copies[same_start(self._copies, messages) :]
            self._copies += map(copy_message, messages[len(self._copies) :])
            given = self._copies
        history = History(given, actions, self._services, self.states[0], self.preload)
        return self._call(self.links[0], history)

    def _accepted(self, shown: Any, messages: list[Message]) -> list[Message]:
        """Only what differs from the last prompt is checked and stored, from its turn's start."""
        if not isinstance(shown, list) or not shown:
            self._check(self.links[-1], shown)
        kept = start = same_start(shown, self._shown)
        while start and self._shown[start := start - 1]["role"] != "assistant":
            pass
        if not only_text_differs(shown[start:], messages[start:]) and find_problem(shown[start:]):
            self._check(self.links[-1], shown)
        fresh = shown[kept:]
        return self._shown[:kept] + (fresh if self._built_in else list(map(copy_message, fresh)))

    def _chained(self, messages: list[Message], actions: Mapping[int, Action]) -> list[Message]:
        shown = [{**message, ORIGIN: i} for i, message in enumerate(messages)]
        for link, state in zip(self.links, self.states, strict=True):
            origins: list[int] = []
            for message in shown:  # one that a policy wrote counts with the one before it
                origins.append(message.get(ORIGIN, origins[-1] if origins else 0))
            theirs = {
                i: actions[m[ORIGIN]] for i, m in enumerate(shown) if m.get(ORIGIN) in actions
            }
            copies = map(copy_message, shown)
            history = History(copies, theirs, self._services, state, self.preload, origins)
            self._check(link, shown := self._call(link, history))
        return [without_origin(message) for message in shown]

    def _call(self, link: Link, history: History) -> Any:
        history.last_call, history.has_agent = self._last_call, self.has_agent
        history.extras, history.cache = self.extras, Cache(self.foresight.block_size, self._outlook)
        return self._run(link.file, partial(link.function, history, **link.settings))

    def _outlook(self, messages: list[Message]) -> Outlook:
        if self.links[1:] or not self._built_in:  # copied, since it may change them in place
            messages = [copy_message(without_origin(message)) for message in messages]
        if self._built_in:
            return self.foresight.outlook(messages, self.extras.tools)
        if problem := find_problem(messages):
            raise ValueError(f"history.cache was given {problem}")
        self.foreseen.append(self.foresight.outlook(messages, self.extras.tools))
        return self.foreseen[-1]

    def _run(self, file: Path, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            if self._guarded:
                return self.guard.call(partial(function, *arguments))
            return function(*arguments)
        except RigError:  # from the engine, in a policy's own call
            raise
        except (Exception, SystemExit) as error:
            raise PolicyFailed(f"the policy failed: {failure(file, error)}") from None

    def _check(self, link: Link, shown: Any) -> None:
        if problem := find_problem(shown):
            raise PolicyFailed(f"the policy at {link.place} returned {problem}.")


def without_origin(message: Message) -> Message:
    return {key: value for key, value in message.items() if key != ORIGIN}
