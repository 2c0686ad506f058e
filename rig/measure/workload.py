"""Defines what the loop needs to know of the work that it measures.

A workload is a set of tasks, such as a live agent's or those of a recording. It gives the loop a
`Work` for each attempt at one of them.

The loop runs and meters the attempts. An arm is a policy under test. A prediction is a run on a
simulated engine.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

from rig.core.checklist import Checklist
from rig.core.errors import BadInput
from rig.core.messages import Tools
from rig.core.notes import Note
from rig.measure.call.branches import Conversations
from rig.measure.call.sender import Sender
from rig.measure.review.attempt import TaskMemory
from rig.record.kind import RunKind
from rig.record.schema import Attempt, Grade, Preload, TaskEntry
from rig.record.store import Store
from rig.settings.study import OWN_AGENT, ArmSettings
from rig.tokens.tokenizer import Tokenizer


class Work(Protocol):
    """What an attempt is to do. Only `play` is measured, and the rest is read after it.

    The attempt's line gets `tool_s`, the seconds of its commands, and `format_errors`, the number
    of malformed replies. `patch` is what gets graded, if anything, and `trajectory` is saved.
    """

    @property
    def tool_s(self) -> float: ...

    @property
    def format_errors(self) -> int | None: ...

    @property
    def patch(self) -> str | None: ...

    def play(self) -> str:
        """Make the attempt's calls, and return the status that it ends with."""

    def trajectory(self) -> dict[str, Any]: ...


class Workload(ABC):
    kind: RunKind
    tasks: list[TaskEntry]
    kind_of_line: type[Attempt] = Attempt
    tools: Tools = None
    spread_s = 0.0
    """In a prediction, agents that run at once start at random within this time."""
    one_history = False
    """Whether each task is known to be a single conversation."""
    load_only = False
    """Whether only the server's load is asked about, and not what a policy forgets."""
    details: dict[str, Any]
    notes: list[Note]
    memories: dict[str, TaskMemory]
    """What a prediction keeps of each task from one attempt to the next."""

    @abstractmethod
    def fingerprint(self) -> str:
        """Return a hash of the tasks, by which a resumed run knows that they are the same."""

    # Before the engine starts, this checks that the chat template suits the work's prompts.
    @abstractmethod
    def check_template(self, tokenizer: Tokenizer, checks: Checklist) -> None: ...

    @abstractmethod
    def work(self, task: str, conversations: Conversations) -> AbstractContextManager[Work]:
        """Set up an attempt at the task, and clear it away when the context ends."""

    def check(self, tasks: Sequence[str], checks: Checklist) -> None:
        """Before the engine starts, find what cannot be done here."""

    def agent_version(self, arm: ArmSettings) -> str | None:
        """Return the pinned versions behind an arm's agent, or None for the rig's own agent.

        Only tasks that ask for a fix can be given to another agent, so the other workloads refuse
        such an arm.
        """
        if arm.agent != OWN_AGENT:
            raise BadInput(f"{arm.agent} can be run only by rig run, on tasks that ask for a fix.")
        return None

    def shares_starts(self, arm: str) -> bool:
        """Return whether the fast design may make this arm's first steps once for several arms."""
        return True

    def conclude(self, work: Work) -> None:
        """After the meters have stopped, take from the workspace what is to be graded."""

    def meet_engine(
        self, sender: Sender, tokenizer: Tokenizer, max_context: int, checks: Checklist
    ) -> None:
        """Once a real engine is up and checked, send it any set-up requests of the work's own.

        A workload may time the engine here, to size its work. It is called again after each
        restart.
        """

    def label_of(self, task: str) -> str:
        """Return what a line of progress calls a task."""
        return task

    def pretokenize(self, task: str, tokenizer: Tokenizer) -> None:
        """Before an attempt's time starts, tokenize what is known of it."""

    def keep_names(self, stored: Sequence[TaskEntry]) -> None:
        """Before going on in a folder, give the tasks the names that they have there.

        The folder's attempts go by those names, and recordings with the same content may have
        others now.
        """

    def original(self, task: str) -> str:
        """Return the task of which this one is a copy, or else the task itself.

        Copies let more agents run at once than there are recordings. In a prediction, they share
        their original's tokenized text.
        """
        return task

    def take_over(self, folder: Path) -> None:
        """Clear away what a dead run in this folder left behind.

        It is also called at the end of a run whose threads may have left workspaces behind.
        """

    def preloads(self, tasks: Sequence[str], store: Store) -> dict[str, Preload]:
        """Return, by task, the retrieved text that an arm with a preload starts with.

        Only a live agent's workload can search for it, so the others refuse such an arm.
        """
        raise BadInput("recorded turns cannot be given a preload.")

    def grade(self, store: Store) -> list[Grade]:
        """Between blocks, judge what the attempts made, and give the new verdicts.

        Recorded turns make no patch, so by default there is nothing to judge.
        """
        return []

    def grade_one(self, store: Store, task: str, patch: str) -> list[Grade]:
        """Return a list with the patch's verdict, or an empty one if it cannot be judged now.

        The fast design, which runs many tasks at once, calls this as each task ends. Its decision
        on an arm's quality cannot wait for the end of a block.
        """
        return []
