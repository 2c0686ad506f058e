"""Measuring an engine's profile, and telling from one how long a study will take."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rig.cli.finish import finish
from rig.cli.recorded import make_job, study_for, with_some_tokenizer
from rig.core.errors import BadInput
from rig.core.files import PRIVATE, write_whole
from rig.logs.builder import Builder
from rig.logs.load import Recordings
from rig.logs.workload import TraceWorkload
from rig.measure.engines import engine_for
from rig.measure.loop.job import Job
from rig.record.profile import FILE, USUAL_OUTPUT, Profile
from rig.record.reader import read_lines
from rig.record.schema import Burst
from rig.record.whole import read_record
from rig.results.fit import MIN_TASKS, fit_profile
from rig.settings.study import EngineSettings, PreloadSettings, ProtocolSettings
from rig.study.bursts import Bursts
from rig.study.made_up import MadeUpCalls
from rig.wire.parts import tool_call

# An attempt like the study's mean one, in tokens.
USUAL_CALLS, USUAL_OPENING, USUAL_OBSERVATION = 26, 3000, 280


def calibrate(
    paths: Sequence[str], out: Path, minutes: float, settings: Mapping[str, Any]
) -> Profile:
    """Measure made-up calls or, if there are `paths`, their turns with and without masking."""
    if not 0 < minutes <= 600:
        raise BadInput(f"--minutes must be above 0 and at most 600, not {minutes:g}.")
    arms = ["eager", "mask-3"] if paths else ["eager"]
    defaults = {"protocol.shards": 2, "protocol.idle_s": 10, "meters.interval_s": 0.1}
    settings = {**settings, "arms": arms} | {k: v for k, v in defaults.items() if k not in settings}
    if paths:
        job = make_job(paths, (), settings, predicting=False)
    else:
        study, _ = study_for((), (), settings, predicting=False)
        workload = MadeUpCalls(minutes)
        job = Job("calibration", study, workload, [task.id for task in workload.tasks])
    if len(job.tasks) < MIN_TASKS:
        raise BadInput(f"give at least {MIN_TASKS} trajectories, or none for made-up calls.")
    if job.study.protocol.concurrency != [1]:
        raise BadInput("a calibration chooses its own batches. Leave protocol.concurrency out.")
    if "protocol.concurrency" in engine_for(job.study).takes and not any(read_lines(out, Burst)):
        job.afterwards = lambda session, store: Bursts(session, store, 30 * minutes).measure()
    finish(job, out)
    profile = fit_profile(read_record(out))
    write_whole(out / FILE, profile.model_dump_json(indent=2), PRIVATE)
    return profile


def estimate_night(job: Job) -> dict[str, Any]:
    """The hours of a study whose attempts are like the published study's mean one."""
    study, log = job.study, Builder()
    calls = min(USUAL_CALLS, study.agent.max_calls)
    log.say("system", "Fix it.")
    log.say("user", " and" * USUAL_OPENING)
    for turn in range(calls):
        call = tool_call(turn, "bash", json.dumps({"command": f"cat module{turn}.py"}))
        log.reply(
            {"role": "assistant", "content": " so" * (USUAL_OUTPUT - 30), "tool_calls": [call]}
        )
        log.result(None, f"{turn}" + " or the line\n" * (USUAL_OBSERVATION // 4), 0)
    log.trace.id = "usual"
    log.trace.keep_first(calls)
    changes = {
        "engine": EngineSettings(
            kind="simulated", prefix_caching=study.engine.prefix_caching, args=study.engine.args
        ),
        "also_estimate": None,
        "protocol": ProtocolSettings(rho=study.protocol.rho),
        "preload": PreloadSettings(),
    }
    workload = TraceWorkload(Recordings([log.trace]), "predicted")
    usual = finish(
        Job("usual", with_some_tokenizer(study.model_copy(update=changes))[0], workload, ["usual"]),
        None,
    )
    attempts = Counter[tuple[str, float]]()
    for block in (blocks := job.blocks()):
        attempts[block.arm, block.rho] += len(block.tasks)
    each = usual.attempts.set_index(["arm", "rho"])["model_s"]
    model_s = sum(count * each[key] for key, count in attempts.items())
    metered = (usual.summary["profile"] or {}).get("idle_w") is not None
    idle_s = len(blocks) * study.protocol.idle_s * 1.5 * metered  # with the cool-down
    return {
        "predicted_hours": float(model_s + idle_s) / 3600,
        "predicted_from": (
            f"{'the profile' if study.profile else 'an estimate for the card'}, for attempts of "
            f"{calls} calls as large as the published study's, one at a time. "
            "Commands and grading come on top; a pilot with --limit measures those too."
        ),
        "warnings": [text for text in usual.summary["warnings"] if "profile" in text],
    }
