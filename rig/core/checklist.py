"""The checks that come before a run, and what they found."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from rig.core.errors import RigError
from rig.core.terminal import say


class Caution(str):
    """What a check returns when the run may go on, but its reader must know something."""


@dataclass(frozen=True)
class Finding:
    check: str
    status: Literal["ok", "warning", "failed"]
    detail: str


class Checklist:
    """Runs checks and keeps their findings.

    A run stops at the first failure. `rig doctor` goes on, to show them all.
    """

    def __init__(
        self,
        stop_at_failure: bool,
        show: Callable[[Finding], None] = lambda _: None,
        quiet: bool = False,
    ) -> None:
        """`show` is given each finding at once, since the next check may take minutes. A list
        that stops at a failure prints its warnings too, unless it is `quiet`."""
        self._show = show
        self._quiet = quiet
        self._stop_at_failure = stop_at_failure
        self.findings: list[Finding] = []

    @property
    def passed(self) -> bool:
        """Return whether no check has failed so far. A warning is no failure."""
        return all(finding.status != "failed" for finding in self.findings)

    def do(self, name: str, check: Callable[[], str | None], fatal: bool = True) -> bool:
        """Run a check, note its finding, and return False if it raised an error.

        A check raises RigError with the fix, or returns what it saw, or None if it is moot.

        A list that stops at a failure lets the error through. In any other, the error of a check
        that is not `fatal` is only a warning.
        """
        try:
            detail = check()
        except RigError as error:
            if self._stop_at_failure:
                raise
            self._found(Finding(name, "failed" if fatal else "warning", str(error)))
            return False
        if isinstance(detail, Caution):
            self._found(Finding(name, "warning", detail))
            self.tell(f"Warning: {detail}")
        elif detail:
            self._found(Finding(name, "ok", detail))
        return True

    def tell(self, text: str) -> None:
        """Print a line in a run. `rig doctor` shows its findings in their place."""
        if self._stop_at_failure and not self._quiet:
            say(text)

    def _found(self, finding: Finding) -> None:
        """Keep a finding and show it at once, since the next check may take minutes."""
        self.findings.append(finding)
        self._show(finding)
