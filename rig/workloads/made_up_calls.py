"""The work of `rig calibrate` without recordings: calls of many shapes, as large as time allows."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from itertools import product
from random import Random
from typing import Any

from rig.calls.conversation import Conversation
from rig.core.clock import now_s
from rig.core.ids import digest
from rig.core.messages import Request
from rig.engines.base import ContextOverflow
from rig.tokens.tokenizer import Tokenizer
from rig.workloads.base import Converse, Episode
from rig.workloads.trace_workload import TraceWorkload
from rig.workloads.traces.load import Recordings
from rig.workloads.traces.trace import Trace

WORDS = "the file test value return error line name self data list path for if in not".split()  # noqa: SIM905
# The prompt, as a share of the largest; the uncached share of that; whether the reply is long.
SHAPES = {
    f"context-{context}-uncached-{new}-{'long' if long else 'short'}": (context, new, long)
    for new, long, context in product((0.02, 0.2, 0.8), (False, True), (1, 0.1, 0.4))
}
SMALLEST, LARGEST, LONGEST_REPLY = 128, 131_072, 1024


@dataclass(frozen=True)
class _Episode:
    conversation: Conversation
    play: Callable[[], str]
    tool_s = 0.0
    format_errors = 0
    patch = None

    def trajectory(self) -> dict[str, Any]:
        return {}


class MadeUpCalls(TraceWorkload):
    def __init__(self, minutes: float) -> None:
        super().__init__(Recordings([Trace(name, name) for name in SHAPES]), "scripted")
        self.details = {}
        self._slot_s = 60 * minutes / (len(SHAPES) + 2)
        self._random = Random(0)
        self._largest = self._long = self._token = 0
        self._tokens_per_word = 1.0

    def fingerprint(self) -> str:
        return digest([SHAPES, self._slot_s])

    def pretokenize(self, task: str, tokenizer: Tokenizer) -> None:
        ids = tokenizer.encode(" ".join(WORDS))
        self._token, self._tokens_per_word = int(ids[-1]), len(ids) / len(WORDS)

    def episode(self, task: str, converse: Converse) -> AbstractContextManager[Episode]:
        conversation = converse()
        return nullcontext(_Episode(conversation, lambda: self._play(conversation, *SHAPES[task])))

    def _play(self, conversation: Conversation, context: float, new: float, long: bool) -> str:
        """A cold call, and then calls that keep its start, for as long as one shape may take."""
        if not self._largest:
            self._size_up(conversation)
        prompt, end_s, took_s = context * self._largest, now_s() + self._slot_s, 0.0
        kept = self._text(prompt * (1 - new))
        self._send(conversation, kept, "Go on.", 2)
        while now_s() + took_s / 2 < end_s or not took_s:
            took_s = self._send(
                conversation, kept, self._text(prompt * new), self._long if long else 2
            )
        return "Completed"

    def _size_up(self, conversation: Conversation) -> None:
        """Find the reply and the prompt that take about a third of a shape's time."""
        reply_s = self._send(conversation, "", "Go on.", 16)
        self._long = max(16, min(LONGEST_REPLY, int(16 * self._slot_s / 3 / reply_s)))
        size, fitted = float(SMALLEST), SMALLEST
        with suppress(ContextOverflow):
            while size <= LARGEST:
                took_s, fitted = self._send(conversation, self._text(size), "Go on.", 1), int(size)
                if took_s > self._slot_s / 3:
                    break
                size *= 1.5
        self._long = min(self._long, fitted // 2)
        self._largest = int(0.95 * fitted) - self._long

    def _text(self, tokens: float) -> str:
        return " ".join(self._random.choices(WORDS, k=max(1, int(tokens / self._tokens_per_word))))

    def _send(self, conversation: Conversation, kept: str, fresh: str, output: int) -> float:
        messages = [{"role": "system", "content": kept}, {"role": "user", "content": fresh}]
        start_s = now_s()
        conversation.as_recorded(Request(messages, output_ids=[self._token] * output))
        return now_s() - start_s
