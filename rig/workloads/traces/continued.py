"""A conversation whose agent now and then replaces its history, as it does with a summary."""

from collections import Counter
from collections.abc import Hashable, Iterable
from itertools import pairwise
from typing import NamedTuple

from rig.core.messages import Message, Usage
from rig.workloads.traces.builder import RESTARTED, Builder
from rig.workloads.traces.trace import Trace

SHRANK = "calls whose prompt the provider reports as much shorter, though the log shows no edit"
SHRANK_BELOW = 0.7  # dropped reasoning alone shortens a prompt by less


class SubAgent(NamedTuple):
    start_s: float | None
    traces: list[Trace]


class Continued:
    """Each history becomes a trace. A reply that stays in the next one is a call only once."""

    def __init__(self, sub_agents: Iterable[SubAgent] = ()) -> None:
        self.gaps = Counter[str]()
        """What belongs to no one history."""
        self._logs: list[Builder] = []
        self._replies: set[Hashable] = set()
        self._waiting = sorted(sub_agents, key=lambda each: each.start_s or 0)

    def begin(self) -> Builder:
        self._logs.append(Builder())
        return self._logs[-1]

    def is_new(self, reply_id: Hashable) -> bool:
        """True the first time only."""
        known = reply_id in self._replies
        self._replies.add(reply_id)
        return not known

    def reply(self, reply_id: Hashable, message: Message, usage: Usage | None) -> None:
        log, is_call = self._logs[-1], self.is_new(reply_id)
        asked_s = log.asked_s or log.now_s or 0
        while is_call and self._waiting and (self._waiting[0].start_s or 0) < asked_s:
            self._attach_next(log)
        log.reply(message, usage, is_call)

    def traces(self, name: str = "") -> list[Trace]:
        logs = [log for log in self._logs if log.trace.turns] or self._logs[-1:] or [Builder()]
        while self._waiting:
            self._attach_next(logs[-1])
        traces = [log.finish() for log in logs]
        traces[0].gaps += self.gaps
        for number, trace in enumerate(traces):
            trace.id = name
            trace.gaps[RESTARTED] += number > 0
            sizes = [turn.usage.prompt_tokens for turn in trace.turns if turn.usage]
            trace.gaps[SHRANK] += sum(new < old * SHRANK_BELOW for old, new in pairwise(sizes))
        return traces

    def _attach_next(self, log: Builder) -> None:
        for trace in self._waiting.pop(0).traces:
            log.add_child(trace)


def add_user_text(log: Builder, text: str) -> None:
    """For agents that send neighbouring user messages as one."""
    messages = log.trace.messages
    if messages and messages[-1]["role"] == "user":
        text = f"{messages.pop()['content']}\n{text}"
    log.say("user", text)
