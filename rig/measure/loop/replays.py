"""The second half of the fast design: an arm's own calls, sent again one at a time."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from rig.core.arrays import Ids
from rig.core.checklist import Checklist
from rig.core.messages import Exchange
from rig.measure.call.branches import Conversations
from rig.measure.engines.base import ContextOverflow
from rig.measure.workload import Work, Workload
from rig.record.reader import read_lines
from rig.record.schema import Attempt, Call, Replay
from rig.record.trajectories import Trajectories
from rig.record.views import unpack
from rig.tokens.tokenizer import Tokenizer

SLIGHT = 16  # tokens by which a model's own spelling of a reply may differ from the template's


class _Calls:
    tool_s, format_errors, patch = 0.0, 0, None

    def __init__(self, calls: list[tuple[Exchange, Call]], conversations: Conversations) -> None:
        self._conversation, tokenizer = conversations.begin(), conversations.shared.tokenizer
        # Tokenized before its time starts.
        self._calls = [(sent, _as_written(sent, call, tokenizer)) for sent, call in calls]

    def play(self) -> str:
        talk = self._conversation
        try:
            for sent, reply in self._calls:
                talk.sender.conversation = sent.conversation
                talk.send_fixed(talk.note(sent.prompt, sent.tools, sent.reply), reply=reply)
        except ContextOverflow:
            return "ContextOverflow"
        return "Completed"

    def trajectory(self) -> dict[str, Any]:
        return {}


def _as_written(sent: Exchange, call: Call, tokenizer: Tokenizer) -> Ids:
    """As many tokens as the model wrote. The template may give the reply fewer, or more."""
    reply = tokenizer.ids_of(sent)[1]
    missing = (call.output_tokens or len(reply)) - len(reply)
    filler = np.zeros(max(0, missing), np.int32)
    thought = missing > SLIGHT and "reasoning" in (sent.reply or {})  # and that came first
    return np.concatenate([filler, reply] if thought else [reply, filler])[: len(reply) + missing]


class Replays(Workload):
    source, kind_of_line = "replayed", Replay

    def __init__(self, attempts: Mapping[tuple[str, str], Attempt], folder: Path) -> None:
        """`attempts` are by arm and task."""
        self._attempts, self._stored = attempts, Trajectories(folder)
        self._calls = defaultdict[str | None, list[Call]](list)
        for call in read_lines(folder, Call):
            self._calls[call.attempt_id].append(call)

    def fingerprint(self) -> str:
        return ""

    def check_template(self, tokenizer: Tokenizer, checks: Checklist) -> None:
        """The first half has."""

    def work(self, task: str, conversations: Conversations) -> AbstractContextManager[Work]:
        attempt = self._attempts[str(conversations.sender.arm), task]
        views, calls = self._stored.of(attempt)["views"], self._calls[attempt.attempt_id]
        answered = [each for each in zip(unpack(views), calls, strict=True) if not each[1].error]
        return nullcontext(_Calls(answered, conversations))
