"""The second half of the fast design: an arm's own calls, sent again one at a time."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from rig.core.checklist import Checklist
from rig.core.messages import Exchange
from rig.measure.call.branches import Conversations
from rig.measure.engines.base import ContextOverflow
from rig.measure.workload import Work, Workload
from rig.record.schema import Attempt, Replay
from rig.record.trajectories import Trajectories
from rig.record.views import unpack
from rig.tokens.tokenizer import Tokenizer


class _Calls:
    tool_s, format_errors, patch = 0.0, 0, None

    def __init__(self, exchanges: list[Exchange], conversations: Conversations) -> None:
        self._exchanges, self._conversation = exchanges, conversations.begin()
        for sent in exchanges:  # before its time starts
            conversations.shared.tokenizer.ids_of(sent)

    def play(self) -> str:
        talk = self._conversation
        try:
            for sent in self._exchanges:
                talk.sender.conversation = sent.conversation
                talk.send_fixed(talk.note(sent.prompt, sent.tools, sent.reply))
        except ContextOverflow:
            return "ContextOverflow"
        return "Completed"

    def trajectory(self) -> dict[str, Any]:
        return {}


class Replays(Workload):
    source, kind_of_line = "replayed", Replay

    def __init__(self, attempts: Mapping[tuple[str, str], Attempt], stored: Trajectories) -> None:
        """`attempts` are by arm and task."""
        self._attempts, self._stored = attempts, stored

    def fingerprint(self) -> str:
        return ""

    def check_template(self, tokenizer: Tokenizer, checks: Checklist) -> None:
        """The first half has."""

    def work(self, task: str, conversations: Conversations) -> AbstractContextManager[Work]:
        views = self._stored.of(self._attempts[str(conversations.sender.arm), task])["views"]
        answered = [sent for sent in unpack(views) if sent.reply]
        return nullcontext(_Calls(answered, conversations))
