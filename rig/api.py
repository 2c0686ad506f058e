"""Running a study, for programs and for the command line."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rig.errors import BadInput, RigError
from rig.results import Results, load
from rig.runner.job import Job
from rig.runner.task_workload import TaskWorkload
from rig.study_file import find_study, load_study


class Incomplete(RigError):
    """The run ended, but faults left some attempts unmeasured."""

    def __init__(self, missing: int, results: Results) -> None:
        super().__init__(f"faults left {missing} attempts unmeasured. Run again to try them again.")
        self.results = results


def make_job(
    study: str | Path,
    policies: Sequence[str] = (),
    settings: Mapping[str, Any] | None = None,
    limit: int | None = None,
) -> Job:
    if limit is not None and limit < 1:
        raise BadInput(f"the limit must be at least 1, not {limit}.")
    loaded = load_study(study, settings, policies)
    workload = TaskWorkload(loaded)
    tasks = [task.id for task in workload.tasks][:limit]
    return Job(find_study(study).stem, loaded, workload, tasks)


def finish(job: Job, out: str | Path | None) -> Results:
    folder = Path(out) if out else Path("runs", job.name)
    missing = job.run(folder)
    results = load(folder, baseline=job.study.arms[0].name)
    if missing:
        raise Incomplete(missing, results)
    return results


def run(
    study: str | Path,
    *,
    out: str | Path | None = None,
    policies: Sequence[str] = (),
    settings: Mapping[str, Any] | None = None,
    limit: int | None = None,
) -> Results:
    """Do what `rig run` does. `settings` override the study's by dotted key, as `--set` does."""
    return finish(make_job(study, policies, settings, limit), out)
