"""What the loop needs to know of the work that it measures."""

from contextlib import AbstractContextManager
from typing import Any, Protocol

from rig.policies.history import Tools
from rig.record.schema import Source, TaskEntry
from rig.record.writer import Writer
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
    tools: Tools

    def fingerprint(self) -> str: ...

    def check(self) -> None:
        """Refuse, before the engine starts, work that cannot be done here."""

    def episode(self, task: str, turns: Turns) -> AbstractContextManager[Episode]: ...

    def settle(self, writer: Writer) -> None:
        """Between blocks, do what must stay outside the measured time."""
