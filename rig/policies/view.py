"""Applies a policy call after call, and checks what it returns."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from rig.core.errors import BadInput, RigError
from rig.core.messages import Action, LastCall, Message, copy_message
from rig.policies.check import find_problem, only_text_differs
from rig.policies.guard import Guard
from rig.policies.hindsight import hindsight
from rig.policies.history import History, Services
from rig.policies.spec import Link, Policy, failure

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


class View:
    """What the model sees during one attempt, whose history only grows."""

    def __init__(
        self,
        policy: Policy,
        services: Services,
        preload: str = "",
        recording: Recording | None = None,
        guard: Guard | None = None,
    ) -> None:
        """Only `hindsight` is shown the `recording`, since no other policy may know the future."""
        self.preload = preload
        self.states: list[dict[Any, Any]] = [{} for _ in policy.links]
        self.changed_prompts = 0
        # A user's file is run anew, so that its globals carry nothing over from another attempt.
        self._guard = None if policy.built_in else guard
        run = self._guard.call if self._guard else operator.call
        self.links = [replace(k, function=run(k.load)) if k.load else k for k in policy.links]
        if recording and [link.function for link in self.links] == [hindsight]:
            whole = History(recording.messages, recording.actions, services, {})
            self.states[0]["recording"] = whole, recording.lengths
        self._services: Services = self._guard or services
        self._copies: list[Message] = []

    def of(
        self,
        messages: list[Message],
        actions: Mapping[int, Action],
        last_call: LastCall | None = None,
    ) -> list[Message]:
        self._last_call = last_call
        shown = (self._chained if self.links[1:] else self._single)(messages, actions)
        self.changed_prompts += shown != messages
        return shown

    def _single(self, messages: list[Message], actions: Mapping[int, Action]) -> list[Message]:
        # The copies serve from call to call, until a policy changes one in place.
        copies = self._copies
        copies += map(copy_message, messages[len(copies) :])
        history = History(copies, actions, self._services, self.states[0], self.preload)
        shown = self._call(self.links[0], history)
        if copies != messages:
            self._copies = []
        elif type(shown) in (list, History):
            originals = dict(zip(map(id, copies), messages, strict=True))
            shown = [originals.get(id(message), message) for message in shown]
            if only_text_differs(shown, messages):
                return shown
        return self._checked(self.links[0], shown)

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
            shown = self._checked(link, self._call(link, history))
        return [without_origin(message) for message in shown]

    def _call(self, link: Link, history: History) -> Any:
        history.last_call = self._last_call
        try:
            if self._guard:
                return self._guard.call(partial(link.function, history, **link.settings))
            return link.function(history, **link.settings)
        except RigError:  # from the engine, in a policy's own call
            raise
        except (Exception, SystemExit) as error:
            raise PolicyFailed(f"the policy failed: {failure(link.file, error)}") from None

    def _checked(self, link: Link, shown: Any) -> list[Message]:
        if problem := find_problem(shown):
            raise PolicyFailed(f"the policy at {link.place} returned {problem}.")
        return [copy_message(message) for message in shown]


def without_origin(message: Message) -> Message:
    return {key: value for key, value in message.items() if key != ORIGIN}
