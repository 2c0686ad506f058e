"""Shows on standard error what each card does, how the arms stand, and when the run will end.

An arm is a policy under test. In the fast design, attempts are first made many at once, and some
are then sent again alone to be timed, as replays.
"""

import threading
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta
from statistics import fmean
from typing import Self

from rich.console import Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from rig.core.betting import Decision
from rig.core.clock import now_s
from rig.core.grammar import counted
from rig.core.terminal import plain, plain_console
from rig.measure.workload import Workload
from rig.record.schema import ALONE, Attempt, Grade, Replay

MOST_ARMS = 12  # rows in the live table
# These are the words for the quality gate's decision about an arm.
STATES = {"pass": "as good", "worse": "worse", None: "running"}


class Progress:
    """Keeps a live display on a terminal, and prints a line for each measured attempt."""

    def __init__(self, workload: Workload, arms_to_run: Iterable[str]) -> None:
        """Expect one attempt for each time that `arms_to_run` names an arm."""
        self._kind = workload.kind
        self._label_of = workload.label_of
        self._left = Counter(arms_to_run)
        self._lock = threading.RLock()
        self._done: dict[str, list[Attempt]] = defaultdict(list, {arm: [] for arm in self._left})
        self._grades: dict[tuple[str, str | None], float] = {}
        self._decided: Mapping[str, Decision] = {}
        self._doing: dict[str, str] = {}
        self._seconds: dict[str, list[float]] = defaultdict(list)
        self._last_s = now_s()
        self._done_count = 0
        self._console = plain_console(stderr=True)
        self._live = Live(
            console=self._console,
            get_renderable=self._display,
            transient=True,
            redirect_stderr=False,
            refresh_per_second=1,  # drawing shares the processor with what is measured
        )

    def __enter__(self) -> Self:
        """Start the live display, but only on a terminal, since it redraws itself in place."""
        if self._console.is_terminal:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def say(self, text: str) -> None:
        """Print a line through the live display's console, so that it stays above the display."""
        self._console.print(plain(text), soft_wrap=True)

    def doing(self, text: str) -> None:
        """Show what the calling thread does. With several cards, a thread has its card's name."""
        thread = threading.current_thread().name
        label = thread if thread.startswith("card") else self._kind.source
        with self._lock:
            self._doing[thread] = plain(f"{label}: {text}")

    def begin(self) -> None:
        """Start the clock by which time left is estimated, once the engine is up."""
        self._last_s = now_s()

    def finished(self, attempt: Attempt) -> None:
        """Count an attempt as done, and print a line about it unless it is predicted."""
        with self._lock:
            # Counted from the last attempt's end, so that set-up, idling and grading are included.
            self._seconds[attempt.arm].append(now_s() - self._last_s)
            self._last_s = now_s()
            self._done_count += 1
            self._left[attempt.arm] -= 1
            self._done[attempt.arm].append(attempt)
            if self._kind.is_predicted:
                return
            place = self._done_of_total()
            left = timedelta(seconds=round(self._seconds_left()))
        what = f"{self._label_of(attempt.task)} under {attempt.arm}"
        if attempt.load != ALONE:
            what += f" (ρ {attempt.rho:g}, {attempt.concurrency} at once)"
        start_s, end_s = attempt.crowded_s or (attempt.start_s or 0, attempt.end_s or 0)
        self.say(
            f"{place} [{attempt.source}] {what}: {attempt.status} after "
            f"{counted(attempt.calls, 'calls')} and {end_s - start_s:.1f} s; about {left} left"
        )
        if attempt.failure:
            self.say(f"It counts as a failure of {attempt.arm}: {attempt.failure}")

    def graded(self, grades: Iterable[Grade]) -> None:
        """Keep the scores for the table's Resolved column. Equal patches share a grade."""
        with self._lock:
            for grade in grades:
                self._grades[grade.task, grade.patch] = float(grade.score or grade.resolved or 0)

    def expect(self, arms_to_run: Iterable[str], decided: Mapping[str, Decision]) -> None:
        """Replace the attempts that are left, for a plan that changes as the run goes."""
        with self._lock:
            self._left = Counter(arms_to_run)
            self._decided = decided

    def again(self, attempt: Attempt) -> None:
        """Take back a finished attempt that has become invalid, and is to be run again."""
        with self._lock:
            self._left[attempt.arm] += 1
            self._done_count -= 1
            done = self._done[attempt.arm]
            self._done[attempt.arm] = [each for each in done if each is not attempt]

    def _done_of_total(self) -> str:
        return f"{self._done_count}/{self._done_count + self._left.total()}"

    def _seconds_left(self) -> float:
        """Estimate the time left from each arm's mean. An arm without one gets the others' mean."""
        typical = {arm: fmean(seconds) for arm, seconds in self._seconds.items()}
        unseen = fmean(typical.values())
        return sum(count * typical.get(arm, unseen) for arm, count in self._left.items())

    def _display(self) -> RenderableType:
        """Return what the live display draws at each refresh.

        That is each card's activity, the count done and the expected end. Except in a prediction, a
        table of the arms comes first.
        """
        with self._lock:
            end = ""
            if self._seconds:
                at = datetime.now() + timedelta(seconds=self._seconds_left())
                end = f", to end at about {at:%a %H:%M}"
            lines = [Text(text) for text in self._doing.values()]
            lines.append(Text(f"{self._done_of_total()} done{end}"))
            if self._kind.is_predicted:
                return Group(*lines)
            return Group(self._table_of_arms(), *lines)

    def _table_of_arms(self) -> Table:
        """Return each arm's means so far. Replays count only for the seconds and the joules."""
        table = Table("Policy", "Attempts", "Resolved", "Calls", "Seconds", "Joules", "", box=None)
        for arm, lines in list(self._done.items())[:MOST_ARMS]:
            attempts = [line for line in lines if not isinstance(line, Replay)]
            grades = [self._grades.get((attempt.task, attempt.patch)) for attempt in attempts]
            seconds = [line.end_s - line.start_s for line in lines if line.start_s and line.end_s]
            state = STATES[self._decided.get(arm)]
            if state == "running" and self._left[arm] < 1:
                state = "done"
            table.add_row(
                Text(plain(arm)),
                str(len(attempts)),
                _mean(grades, ".0%"),
                _mean([attempt.calls for attempt in attempts], ".1f"),
                _mean(seconds, ",.1f"),
                _mean([line.net_energy_j for line in lines], ",.0f"),
                state,
            )
        return table


def _mean(values: Iterable[float | None], form: str) -> str:
    """Format the mean of the values that are known, or return "" if none is."""
    known = [value for value in values if value is not None]
    return f"{fmean(known):{form}}" if known else ""
