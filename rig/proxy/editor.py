"""Applies a policy to requests that come one by one, from any number of conversations.

A policy has state, and a request does not say which conversation it is. So the edit is defined by
the request alone: it is what the policy gives after being run on each earlier turn of that request.
The states that are remembered only save the time of doing so.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import astuple, dataclass, field
from pathlib import Path
from typing import Any

from rig.core.clock import now_s
from rig.core.files import write_whole
from rig.core.ids import digest
from rig.core.messages import LastCall, Message, Tools, Usage
from rig.policies.elsewhere import Elsewhere
from rig.policies.guard import Guard
from rig.policies.spec import Policy
from rig.policies.view import View, without_origin
from rig.wire.base import Parsed
from rig.wire.parts import Json
from rig.workloads.traces.builder import Builder
from rig.workloads.traces.threads import Prefixes

MOST_CONVERSATIONS = 256
MOST_CHARS = 128_000_000
MOST_MEMOS = 4096
POLICY_SECONDS = 30  # for one request, without the policy's model calls
Ask = Callable[[Json, int], str]
"""Sends a body in the request's own form, and gives the text of a reply of so many tokens."""


class Memo:
    """The latest values of what is not in a request: a policy's summaries, and what it was told."""

    def __init__(
        self, known: Iterable[tuple[str, Any]] = (), keep: Callable[[str, Any], None] | None = None
    ) -> None:
        self._values: OrderedDict[str, Any] = OrderedDict()
        self._keep, self._turn = keep, threading.Lock()
        for key, value in known:
            self.put(key, value)

    def put(self, key: str, value: Any) -> None:
        with self._turn:
            self._values[key] = value
            self._values.move_to_end(key)
            if len(self._values) > MOST_MEMOS:
                self._values.popitem(last=False)

    def get(self, key: str, make: Callable[[], Any] | None = None) -> Any:
        value = self._values.get(key)
        if value is None and make and (value := make()) is not None and self._keep:
            self._keep(key, value)
        if value is not None:
            self.put(key, value)
        return value


class _Services(Elsewhere):
    parsed: Parsed
    """The request that is being edited."""
    send: Ask | None

    def __init__(self, answers: Memo, files: Path | None) -> None:
        self._answers, self._files = answers, files

    def ask(self, messages: list[Message], max_tokens: int) -> str:
        if not (send := self.send):
            return super().ask(messages, max_tokens)
        key = digest([Prefixes(messages, None).first[-1].hex(), max_tokens])
        body = self.parsed.rewritten(list(map(without_origin, messages)), self.parsed.tools)
        return str(self._answers.get(key, lambda: send(body, max_tokens)))

    def save(self, name: str, text: str) -> str:
        if not self._files:
            return super().save(name, text)
        if not (path := self._files / digest(text) / Path(name).name).exists():
            write_whole(path, text)
        return str(path)


@dataclass
class _State:
    view: View
    guard: Guard
    services: _Services
    shown: list[Message]
    chars: int = 0
    log: Builder = field(default_factory=Builder)
    """It finds the action behind each result."""


class Editor:
    def __init__(self, policy: Policy, memo: Memo | None = None, files: Path | None = None) -> None:
        self._policy, self._memo, self._files = policy, memo or Memo(), files
        self._usages = Memo()
        self._states: OrderedDict[bytes, _State] = OrderedDict()
        self._turn = threading.Lock()

    def edit(self, parsed: Parsed, prefixes: Prefixes, ask: Ask | None = None) -> Json:
        """The body under the policy. `prefixes` are those of its messages."""
        messages, keys = parsed.messages, prefixes.first
        lengths = [i for i in prefixes.replies if i and i - 1 not in prefixes.replies]
        lengths.append(len(messages))
        state, done = self._take(parsed, keys, lengths)
        state.services.parsed, state.services.send = parsed, ask
        state.guard.renew()
        state.view.forget_copies()
        for before, length in zip([0, *lengths], lengths, strict=False):
            if length > done:
                state.log.add_request(parsed.pieces[before:length], bool(parsed.tools))
                actions = state.log.trace.actions
                told = self._told(keys[before], keys[length])
                state.shown = state.view.of(messages[:length], actions, told, parsed.tools)
        tools: Tools = state.view.extras.tools
        state.services.send, state.chars = None, sum(len(m["content"]) for m in messages)
        self._put_back(keys[-1], state)
        return parsed.rewritten(state.shown, tools)

    def answered(self, prefixes: Prefixes, usage: Usage | None) -> None:
        counts = (usage.prompt_tokens, usage.cached_tokens) if usage else (None, None)
        self._usages.put(prefixes.first[-1].hex(), (*counts, now_s()))

    def _told(self, before: bytes, now: bytes) -> LastCall | None:
        def anew() -> object:
            if not (last := self._usages.get(before.hex())):
                return None
            return astuple(LastCall(last[0], last[1], now_s() - last[2]))

        told = self._memo.get(now.hex(), anew)
        return LastCall(*told) if told else None

    def _take(self, parsed: Parsed, keys: list[bytes], lengths: list[int]) -> tuple[_State, int]:
        """The state after the latest of these turns, which no other request can use meanwhile."""
        with self._turn:
            for length in reversed(lengths):
                state = self._states.pop(keys[length], None)
                retry = length == len(parsed.messages)
                if state and (not retry or state.services.parsed.messages == parsed.messages):
                    return state, length
        services = _Services(self._memo, self._files)
        guard = Guard(services, POLICY_SECONDS, told=(ValueError,))
        return _State(View(self._policy, services, guard=guard), guard, services, []), 0

    def _put_back(self, key: bytes, state: _State) -> None:
        with self._turn:
            self._states[key] = state
            chars = sum(each.chars for each in self._states.values())
            while len(self._states) > MOST_CONVERSATIONS or chars > MOST_CHARS:
                oldest = self._states.popitem(last=False)[1]
                chars -= oldest.chars
