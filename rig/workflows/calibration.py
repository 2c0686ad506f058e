"""`rig calibrate`: measures an engine, and fits a profile to its calls.

A profile gives the seconds and joules of a call from its token counts, for use in predictions.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rig.core.errors import BadInput
from rig.core.files import PRIVATE, write_whole
from rig.measure.engines import engine_for
from rig.measure.loop.job import Job
from rig.record.load import read_record
from rig.record.profile import FILE, Profile
from rig.record.reader import read_lines
from rig.record.schema import Burst
from rig.report.notes.wording import in_words
from rig.results.fit import MIN_TASKS, fit_profile
from rig.study.bursts import Bursts
from rig.study.made_up import MadeUpCalls
from rig.workflows.finish import finish
from rig.workflows.recorded import make_job
from rig.workflows.recorded_settings import study_for

MAX_MINUTES = 600
DEFAULT_SETTINGS = {"protocol.shards": 2, "protocol.idle_s": 10, "meters.interval_s": 0.1}
BURST_S_PER_MINUTE = 30  # Bursts of concurrent requests take half as long again as --minutes.


def calibrate(
    paths: Sequence[str], out: Path, minutes: float, settings: Mapping[str, Any]
) -> Profile:
    """Measure calls, and return the profile fitted to them. Both are kept in the folder `out`.

    Without `paths`, the calls are made up to fill about `minutes`. A second call resumes in `out`.
    If faults spoil some attempts, it raises Incomplete and fits no profile.
    """
    if not 0 < minutes <= MAX_MINUTES:
        raise BadInput(f"--minutes must be above 0 and at most {MAX_MINUTES}, not {minutes:g}.")
    job = _calibration_job(paths, minutes, settings)
    if len(job.tasks) < MIN_TASKS:
        raise BadInput(f"give at least {MIN_TASKS} trajectories, or none for made-up calls.")
    if job.study.protocol.concurrency != [1]:
        raise BadInput("a calibration chooses its own batches. Leave protocol.concurrency out.")
    # An engine that can batch is also timed on bursts, from which loads can be predicted.
    engine_batches = "protocol.concurrency" in engine_for(job.study).takes
    # A calibration that is resumed may have measured its bursts already.
    if engine_batches and not any(read_lines(out, Burst)):
        bursts_s = BURST_S_PER_MINUTE * minutes
        job.afterwards = lambda session, store: Bursts(session, store, bursts_s).measure()
    finish(job, out)

    record = read_record(out)
    assert record.manifest.setup
    caveats = in_words(record.manifest.setup.caveats)
    profile = fit_profile(record, caveats["notes"])
    write_whole(out / FILE, profile.model_dump_json(indent=2), PRIVATE)
    return profile


def _calibration_job(paths: Sequence[str], minutes: float, settings: Mapping[str, Any]) -> Job:
    """Return a job of the recordings' turns with and without masking, or else of made-up calls."""
    settings = dict(settings)
    settings["arms"] = ["eager", "mask-3"] if paths else ["eager"]
    # A study may skip decoding to save time, but a profile must hold what decoding takes.
    if settings.get("engine", {}).get("one_pass_replies"):
        settings["engine"] = settings["engine"] | {"one_pass_replies": False}
    for key, value in DEFAULT_SETTINGS.items():
        settings.setdefault(key, value)
    if paths:
        return make_job(paths, (), settings, predicting=False)
    study, _ = study_for((), (), settings, predicting=False)
    workload = MadeUpCalls(minutes)
    return Job("calibration", study, workload, [task.id for task in workload.tasks])
