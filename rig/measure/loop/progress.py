"""Shows on standard error how far the run is, and how long it has left."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from datetime import timedelta
from statistics import fmean
from typing import Self

from rich.progress import BarColumn, MofNCompleteColumn, TextColumn
from rich.progress import Progress as Bar

from rig.core.clock import now_s
from rig.core.grammar import counted
from rig.core.terminal import plain, plain_console
from rig.record.schema import ALONE, Attempt


class Progress:
    """A live bar on a terminal; in a log, a line for each attempt."""

    def __init__(self, source: str, arms_to_run: Iterable[str]) -> None:
        self._source = source
        self._left = Counter(arms_to_run)
        self._total = self._left.total()
        self._seconds: dict[str, float] = defaultdict(float)
        self._timed = Counter[str]()
        self._last_s = now_s()
        self._console = plain_console(stderr=True)
        self._bar = Bar(
            BarColumn(20),
            MofNCompleteColumn(),
            TextColumn("{task.fields[left]}"),
            TextColumn("{task.description}", markup=False),
            console=self._console,
            transient=True,
            redirect_stderr=False,
            refresh_per_second=1,  # drawing shares the processor with what is measured
            disable=not self._console.is_terminal,
        )
        self._row = self._bar.add_task("", total=self._total, left="")

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.stop()

    def say(self, text: str) -> None:
        self._console.print(plain(text), soft_wrap=True)

    def doing(self, text: str) -> None:
        self._bar.update(self._row, description=plain(f"[{self._source}] {text}"))

    def begin(self) -> None:
        """Start the clock by which time left is estimated, once the engine is up."""
        self._last_s = now_s()

    def finished(self, attempt: Attempt) -> None:
        what = f"{attempt.task} under {attempt.arm}"
        if attempt.load != ALONE:
            what += f" (ρ {attempt.rho:g}, {attempt.concurrency} at once)"
        # Counted from the last attempt's end, so that set-up, idling and grading are included.
        self._seconds[attempt.arm] += now_s() - self._last_s
        self._timed[attempt.arm] += 1
        self._last_s = now_s()
        self._left[attempt.arm] -= 1
        left = f"about {timedelta(seconds=round(self._seconds_left()))} left"
        done = self._total - self._left.total()
        self._bar.update(self._row, completed=done, left=left)
        if self._source == "predicted" or attempt.start_s is None or attempt.end_s is None:
            return
        self.say(
            f"{done}/{self._total} [{self._source}] {what}: {attempt.status} after "
            f"{counted(attempt.calls, 'calls')} and {attempt.end_s - attempt.start_s:.1f} s; {left}"
        )

    def again(self, attempt: Attempt) -> None:
        self._left[attempt.arm] += 1

    def _seconds_left(self) -> float:
        typical = {arm: seconds / self._timed[arm] for arm, seconds in self._seconds.items()}
        unseen = fmean(typical.values())
        return sum(count * typical.get(arm, unseen) for arm, count in self._left.items())
