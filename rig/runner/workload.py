"""What the loop needs to know of the work that it measures."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

from rig.policies.history import Tools
from rig.record.schema import Preload, Source, TaskEntry
from rig.record.writer import Writer
from rig.runner.checklist import Checklist
from rig.tokens.tokenizer import Tokenizer
from rig.turns import Turns


class Episode(Protocol):
    """One attempt, set up and ready. Only `play` is measured; the rest is read after it."""

    @property
    def tool_s(self) -> float: ...

    @property
    def format_errors(self) -> int: ...

    @property
    def patch(self) -> str | None: ...

    def play(self) -> str: ...

    def trajectory(self) -> dict[str, Any]: ...


class Workload(Protocol):
    source: Source
    tasks: list[TaskEntry]
    details: dict[str, Any]
    notes: list[str]
    warnings: list[str]

    @property
    def tools(self) -> Tools: ...

    def fingerprint(self) -> str: ...

    def check(self, tasks: Sequence[str], checks: Checklist) -> None:
        """Before the engine starts, find what cannot be done here."""

    def check_template(self, tokenizer: Tokenizer, checks: Checklist) -> None: ...

    def warm(self, task: str, tokenizer: Tokenizer) -> None:
        """Before an attempt's time starts, tokenize what is known of it."""

    def take_over(self, folder: Path) -> None:
        """Clear away what a dead run in this folder left behind."""

    def preloads(
        self, tasks: Sequence[str], writer: Writer, say: Callable[[str], None]
    ) -> dict[str, Preload]: ...

    def episode(self, task: str, turns: Turns) -> AbstractContextManager[Episode]: ...

    def settle(self, writer: Writer) -> None:
        """Between blocks, do what must stay outside the measured time."""
