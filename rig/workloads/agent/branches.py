"""Runs the conversations that a policy starts: in the attempt's sandbox, and within its caps."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from minisweagent.exceptions import FormatError, InterruptAgentFlow, Submitted

from rig.calls.agent import CapReached
from rig.calls.conversation import Conversation
from rig.core.clock import now_s
from rig.core.messages import Action, Message
from rig.policies.history import Branch, Start
from rig.study.settings import AgentSettings
from rig.workloads.agent.environment import Environment
from rig.workloads.agent.model import Model, without_extra
from rig.workloads.tasks.workspace import Workspace

CAPS = ("LimitsExceeded", "TimeExceeded")


@dataclass
class _Copy:
    """Where a branch on a copy of the workspace had got to."""

    restore: Callable[[], None]
    turns: list[Message]
    steps: int


class Branches:
    """Copies take turns in the one workspace, which is put back after each."""

    def __init__(
        self, caps: AgentSettings, model: Model, environment: Environment, workspace: Workspace
    ) -> None:
        self._caps, self._model = caps, model
        self._environment, self._workspace = environment, workspace
        self._copies: dict[str, _Copy] = {}
        self._start_s: float | None = None

    def check_caps(self) -> None:
        self._start_s = self._start_s or now_s()
        if not self._model.conversation.family[1:]:
            return  # the agent's own loop keeps the caps of a single conversation
        if self._model.conversation.counted_calls >= self._caps.max_calls:
            raise CapReached("LimitsExceeded")
        if now_s() - self._start_s >= self._caps.max_seconds:
            raise CapReached("TimeExceeded")

    def work(self, conversation: Conversation, wanted: Start) -> Branch:
        # A script says what the agent does next, which is what a copy does, and not a helper.
        calls = wanted.calls if wanted.copy or self._caps.replies == "live" else 0
        model, before = self._model.for_branch(conversation), self._saved() if wanted.copy else None
        turns, report = self._play(model, wanted, calls)
        self._model.format_errors += model.format_errors
        submitted = any(message["role"] == "exit" for message in turns)
        if before:
            self._copies[conversation.name] = _Copy(self._saved(), turns, model.steps)
        said = [without_extra(message) for message in turns if message["role"] != "exit"]
        branch = Branch(conversation.name, [*wanted.messages, *said], report, submitted)
        if wanted.check:
            done = self._environment.run(wanted.check)
            branch = replace(branch, check=Action(wanted.check, done.exit_status, done.output))
        if before:
            before()
        return branch

    def keep(self, branch: Branch) -> None:
        if branch.name not in self._copies:
            raise ValueError("history.keep needs a conversation just started with copy=True")
        kept, self._copies = self._copies[branch.name], {}
        kept.restore()
        self._model.adopted, self._model.steps = kept.turns, kept.steps
        self._workspace.drop_saved()

    def _saved(self) -> Callable[[], None]:
        name = self._environment.timed(self._workspace.save)
        return lambda: self._environment.timed(lambda: self._workspace.restore(name))

    def _play(self, model: Model, wanted: Start, calls: int) -> tuple[list[Message], str]:
        """Its turns, and its last words if it ended with some."""
        turns: list[Message] = []
        for _ in range(calls):
            try:
                turns.append(reply := model.query([*wanted.messages, *turns]))
                outputs = [self._environment.execute(a) for a in reply["extra"]["actions"]]
                turns += model.format_observation_messages(reply, outputs)
            except FormatError as error:
                answer: dict[str, Any] = error.messages[0]["extra"]["response"]["choices"][0]
                if wanted.report_tokens and not answer["message"].get("tool_calls"):
                    model.format_errors -= 1  # a helper that answers in words has finished
                    return turns, str(answer["message"]["content"])
                turns += error.messages
            except Submitted as ending:
                if wanted.copy:
                    return [*turns, *ending.messages], ""
                return turns[:-1], str(ending.messages[0]["content"])
            except InterruptAgentFlow as ending:
                if (status := ending.messages[0]["extra"]["exit_status"]) in CAPS:
                    raise CapReached(status) from None
                break  # its own context is full, or the script has ended
        return turns, ""
