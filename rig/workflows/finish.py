"""Runs what is left of a job, writes its report page, and returns its results.

A fault is a failure of the rig or the engine, and leaves an attempt unmeasured. A crash is an
error in a policy, and counts as a failed attempt.
"""

import math
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from rig.core.clock import now_s
from rig.core.errors import RigError
from rig.core.grammar import counted
from rig.core.terminal import say
from rig.measure.loop.job import Job
from rig.policies.view import PolicyFailed
from rig.record.reader import read_attempts
from rig.report.api import Results, load

PAGE_S = 60  # This is the least time between two rewrites of the page during a run.
PAGE_SHARE = 0.02  # Rewriting it may take at most this share of the run's time.
PAGE_FILE = "report.html"


class Incomplete(RigError):
    """The run ended and has results, but faults or a policy's crashes cut some attempts short."""

    def __init__(self, why: str, results: Results) -> None:
        """Keep the results, so that the caller can still print the report before it fails."""
        super().__init__(why)
        self.results = results


class _Page:
    """Keeps the report page up to date during a run.

    Another process writes the page, so that no meter's thread is held up.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder.resolve()
        self._due_s = now_s() + PAGE_S

    def rewrite(self) -> None:
        """Write the page if it is due, and set when the next one is."""
        start_s = now_s()
        if start_s < self._due_s:
            return
        self._due_s = math.inf  # No other call may start a page while this one is written.
        page = self._folder / PAGE_FILE
        command = [sys.executable, "-m", "rig", "report", str(self._folder), "--html", str(page)]
        subprocess.run(command, capture_output=True, check=False)
        end_s = now_s()
        self._due_s = end_s + max(PAGE_S, (end_s - start_s) / PAGE_SHARE)


def folder_of(job: Job, out: str | Path | None) -> Path | None:
    """Return the folder of a job's record, or None for a prediction that stays in memory."""
    if out:
        return Path(out)
    return None if job.workload.kind.is_predicted else Path("runs", job.name)


def finish(job: Job, out: str | Path | None, until_s: float | None = None) -> Results:
    """Run the attempts that the folder `out` lacks, and return the results of all of them.

    Without `out`, a prediction stays in memory and is returned at once, and a measurement goes to
    runs/NAME. A folder that holds another study is refused with BadInput. A stop at the timestamp
    `until_s` is no error, and returns the results so far.

    It also writes the folder's report page, even if the run is interrupted. If faults or crashes
    spoiled some attempts, it raises Incomplete, which carries the results. If a policy crashed in
    all of its attempts, it raises PolicyFailed.
    """
    baseline = job.study.arms[0].name
    is_predicted = job.workload.kind.is_predicted
    folder = folder_of(job, out)
    if not folder:
        return Results(job.in_memory(), baseline)
    page = folder / PAGE_FILE
    if not is_predicted:
        job.between_blocks = _Page(folder).rewrite
    try:
        unmeasured = job.fill(folder, until_s)
    except BaseException:
        with suppress(RigError, OSError):  # The first error is the one to tell.
            if job.began and any(read_attempts(folder)):
                load(folder, baseline=baseline).write_html(page)
                say(f"The report on what is done so far is {page}.")
        raise
    results = load(folder, baseline=baseline)
    results.write_html(page)
    _raise_if_a_policy_crashed(job, folder, results)
    if unmeasured:
        attempts = counted(unmeasured, "attempts")
        raise Incomplete(
            f"faults left {attempts} unmeasured. Run again to try them again.", results
        )
    return results


def _raise_if_a_policy_crashed(job: Job, folder: Path, results: Results) -> None:
    """Raise PolicyFailed if an arm crashed in all of its attempts, and Incomplete if in some."""
    arms = [arm.name for arm in job.study.arms]
    attempts = [
        attempt for attempt in read_attempts(folder) if attempt.valid and attempt.arm in arms
    ]
    crashed = [attempt for attempt in attempts if attempt.failure]
    arms_that_worked = {attempt.arm for attempt in attempts if not attempt.failure}
    for attempt in crashed:
        if attempt.arm not in arms_that_worked:
            raise PolicyFailed(str(attempt.failure))
    if crashed:
        first = crashed[0]
        raise Incomplete(
            f"a policy crashed in {counted(len(crashed), 'attempts')}, which count as failures. "
            f"On {first.task} under {first.arm}, {first.failure}",
            results,
        )
