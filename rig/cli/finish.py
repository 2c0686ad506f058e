"""Takes a job to its results, and writes the report."""

from contextlib import suppress
from pathlib import Path

from rig.core.errors import RigError
from rig.core.grammar import counted
from rig.core.terminal import say
from rig.measure.loop.job import Job
from rig.record.reader import read_attempts
from rig.report.for_programs import Results, load


class Incomplete(RigError):
    """The run ended, but faults left some attempts unmeasured."""

    def __init__(self, missing: int, results: Results) -> None:
        super().__init__(
            f"faults left {counted(missing, 'attempts')} unmeasured. Run again to try them again."
        )
        self.results = results


def finish(job: Job, out: str | Path | None, until_s: float | None = None) -> Results:
    baseline = job.study.arms[0].name
    if job.workload.source == "predicted" and not out:
        return Results(job.in_memory(), baseline)
    folder = Path(out) if out else Path("runs", job.name)
    try:
        missing = job.fill(folder, until_s)
    except BaseException:
        with suppress(RigError, OSError):  # the first error is the one to tell
            if job.began and any(read_attempts(folder)):
                load(folder, baseline=baseline).write_html(folder / "report.html")
                say(f"The report on what is done so far is {folder / 'report.html'}.")
        raise
    results = load(folder, baseline=baseline)
    results.write_html(folder / "report.html")
    if missing:
        raise Incomplete(missing, results)
    return results
