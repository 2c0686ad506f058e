"""Finds what would waste the night, with the quickest checks first."""

from collections.abc import Callable
from pathlib import Path

from rig.core.checklist import Caution, Checklist
from rig.core.errors import RigError
from rig.core.hub import weight_bytes
from rig.engines.vllm_install import Installation
from rig.meters.nvml import find_cards
from rig.meters.placement import Placement
from rig.runner.job import Job
from rig.runner.machine import (
    GIB,
    check_card,
    check_disk,
    check_driver,
    check_gpus,
    studies_that_fit,
)
from rig.study.settings import Study
from rig.study.vllm_flags import flag
from rig.workloads.tasks.bubblewrap import check_sandbox

LARGE_BYTES = 2 * GIB


def examine_machine() -> Checklist:
    checks = Checklist(stop_at_failure=False)
    checks.do("GPU", check_gpus)
    if cards := find_cards()[0]:
        checks.do("driver", lambda: check_driver(cards[0], Installation("vllm")), fatal=False)
        checks.do("studies", lambda: studies_that_fit(cards))
    checks.do("disk", lambda: check_disk(Path()))
    checks.do("sandbox", check_sandbox)
    return checks


def examine_study(study: Study, make_job: Callable[[], Job]) -> Checklist:
    """The job is made only if the card can run the study, since that may download its tasks."""
    checks = Checklist(stop_at_failure=False)
    checks.do("GPU", check_gpus)
    check_card(study, Placement(study.meters.gpus).candidates, checks)
    if checks.passed:
        missing = _weights_to_fetch(study)
        make_job().examine(checks, start_engine=missing < LARGE_BYTES)
        if missing >= LARGE_BYTES:
            checks.do(
                "engine",
                lambda: Caution(
                    f"It was not started, since {missing / GIB:.0f} GiB of weights are not here. "
                    "Fetch them with rig prepare, and run rig doctor again."
                ),
            )
    return checks


def _weights_to_fetch(study: Study) -> int:
    engine = study.engine
    if engine.url or engine.random_weights or flag(engine.args, "--load-format") == "dummy":
        return 0
    try:
        whole, here = weight_bytes(study.model, study.revision)
    except RigError:  # starting the engine will show what is wrong
        return 0
    return whole - here
