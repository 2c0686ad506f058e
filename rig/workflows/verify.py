"""`rig verify`: tests the rig's figures on the user's own card, engine and model.

It measures made-up conversations under three arms, two of which are identical twins. It then checks
the hits against a prediction, the twins against each other, the seconds and joules against a fitted
profile, and the card's two energy meters against each other.
"""

import json
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from rig.cache.layout import Layout
from rig.core.checklist import Checklist
from rig.core.errors import BadInput, RigError
from rig.core.files import write_whole
from rig.measure.call.sender import Sender
from rig.measure.cards.estimate import profile_for
from rig.measure.cards.layouts import BATCHED, RETENTION
from rig.measure.cards.sheets import card_named
from rig.measure.loop.job import Job
from rig.measure.loop.probes import check_tool_calls
from rig.measure.machine import describe_host
from rig.record.kind import LIVE_STUDY
from rig.record.load import read_record
from rig.record.reader import Record
from rig.record.sharing.redacted_record import redactor_for
from rig.report.notes import verify_checks
from rig.report.notes.verify_checks import Verdict
from rig.report.summary import summarize
from rig.results.document import Summary
from rig.results.fit import fit_profile
from rig.results.rows import Row, attempt_rows
from rig.settings.load import ENGINE_KEYS, load_study, override
from rig.settings.study import Study
from rig.settings.vllm_flags import flag
from rig.study.agent.prompt import load_prompt
from rig.study.made_up import CONVERSATIONS, MadeUpTurns
from rig.tokens.tokenizer import Tokenizer
from rig.workflows.recorded import predict
from rig.workflows.recorded_settings import TOKEN_SETTINGS

ARMS = ["eager", {"name": "eager-again", "policy": "eager"}, "mask-5"]
SHARDS = 6  # With six, each arm comes first, second and third equally often.
MAX_MINUTES = 600
WORK_SHARE = 0.55  # This share of --minutes is spent on attempts.
IDLE_SHARE = 0.1  # This share of --minutes is spent measuring the idle power.
POWER_INTERVAL_S = 0.1
MAX_INVALID_SHOWN = 10  # The findings list at most this many invalid attempts.
CHECKS_OF_ENERGY = (
    "energy counter",
    "idle drift",
    "energy of identical arms",
    "predicted energy",
)


class _Work(MadeUpTurns):
    """Plays made-up turns, and also asks the model for a live tool call while the engine is up."""

    def __init__(self, study: Study, attempt_s: float) -> None:
        super().__init__(attempt_s)
        self._study = study
        self.tool_call = Verdict("tool call", "left out", "the engine was not reached")

    def meet_engine(
        self, sender: Sender, tokenizer: Tokenizer, max_context: int, checks: Checklist
    ) -> None:
        """Check that the model can call a tool, and keep the verdict in `tool_call`."""
        super().meet_engine(sender, tokenizer, max_context, checks)
        self.tool_call = _check_tool_call(self._study, sender)


def _check_tool_call(study: Study, sender: Sender) -> Verdict:
    """Return the verdict on whether the live model's tool calls come through the engine."""
    if study.engine.random_weights or flag(study.engine.args, "--load-format") == "dummy":
        return Verdict("tool call", "left out", "the weights are random")
    tools = load_prompt(study.agent).tools
    if not tools:
        why = "this study does not use the model's tool calls"
        return Verdict("tool call", "left out", why)
    live_sender = replace(sender, kind=LIVE_STUDY)
    checks = Checklist(stop_at_failure=False)
    checks.do("", lambda: check_tool_calls(study, live_sender, tools))
    (finding,) = checks.findings
    return verify_checks.verdict("tool call", finding.status == "ok", finding.detail)


def verify(name: str, settings: Mapping[str, Any], minutes: float, file: Path) -> dict[str, Any]:
    """Measure the named study's engine for about `minutes`, and return the findings.

    A copy that names no host is written to `file`, so that it can go with a bug report.

    The run's own record is thrown away. A RigError during the run is not raised, but becomes a
    failed check, so that the findings are written all the same.
    """
    if not 0 < minutes <= MAX_MINUTES:
        raise BadInput(f"--minutes must be above 0 and at most {MAX_MINUTES}, not {minutes:g}.")
    study = _study_for_verifying(load_study(name, settings), minutes)
    attempt_s = WORK_SHARE * 60 * minutes / CONVERSATIONS / len(study.arms)
    work = _Work(study, attempt_s)
    # The card's estimate is tested apart, in `_against_estimate`, where it cannot stop the run.
    without_card = study.model_copy(update={"card": None})
    job = Job("verify", without_card, work, [task.id for task in work.tasks])
    write_whole(file, "")  # A place that cannot be written must not cost the measurement.

    about: dict[str, Any] = {"model": study.model, "engine_args": study.engine.args}
    about |= describe_host()
    about["minutes"] = minutes
    verdicts: list[Verdict] = []
    with tempfile.TemporaryDirectory() as scratch:
        try:
            job.fill(Path(scratch, "run"))
            record = read_record(Path(scratch, "run"))
            summary = summarize(record)
            about |= _about_the_run(record, summary)
            verdicts.extend(_judge(study, record, summary, Path(scratch)))
        except RigError as error:
            verdicts.append(verify_checks.verdict("the run", False, str(error)))
    verdicts.append(work.tool_call)
    del about["host"]

    passed = all(verdict.status != "fail" for verdict in verdicts)
    document = {"passed": passed, **about, "checks": [vars(verdict) for verdict in verdicts]}
    redacted = redactor_for(study.model, study.engine.url).labels(document)
    write_whole(file, json.dumps(redacted, indent=2) + "\n")
    return document


def _study_for_verifying(study: Study, minutes: float) -> Study:
    """Return a study with this one's model and engine, and the checks' own arms and protocol."""
    idle_s = IDLE_SHARE * 60 * minutes / SHARDS / len(ARMS)
    settings = study.model_dump(include={*ENGINE_KEYS, "agent", "card"}, exclude_defaults=True)
    settings["arms"] = list(ARMS)
    settings["protocol"] = {"shards": SHARDS, "idle_s": idle_s}
    return override(settings, {"meters.interval_s": POWER_INTERVAL_S}, (), "the study")


def _about_the_run(record: Record, summary: Summary) -> dict[str, Any]:
    """Return the run's conditions, cards, warnings and first invalid attempts."""
    setup = record.manifest.setup
    assert setup
    return {
        **setup.conditions,
        "gpus": list(setup.details["gpus"].values()),
        "warnings": summary["warnings"],
        "invalid": summary["invalid"][:MAX_INVALID_SHOWN],
    }


def _judge(study: Study, record: Record, summary: Summary, scratch: Path) -> Iterator[Verdict]:
    """Yield the verdict of each check on the run, whose folder is `run` in `scratch`."""
    # The profile is fitted to every other conversation and tested on the rest, so that a machine
    # whose speed drifts slows both halves alike.
    tasks = [task.id for task in record.manifest.tasks]
    fitted_tasks = tasks[::2]
    fitted_attempts = [attempt for attempt in record.attempts if attempt.task in fitted_tasks]
    profile = fit_profile(replace(record, attempts=fitted_attempts))

    settings = {key: getattr(study, key) for key in TOKEN_SETTINGS}
    settings |= _settings_of_same_cache(study, record)
    predict(scratch / "run", out=scratch / "predicted", policies=["mask-5"], settings=settings)
    prediction = read_record(scratch / "predicted")

    slowed_tasks = {row["task"] for row in attempt_rows(record) if not row["timed"]}
    held_out_tasks = set(tasks[1::2]) - slowed_tasks
    measured = _rows_to_compare(attempt_rows(record), held_out_tasks)
    predicted = _rows_to_compare(attempt_rows(prediction, profile=profile), held_out_tasks)

    for arm in ("eager", "mask-5"):
        yield verify_checks.hits_as_predicted(arm, record, prediction)
    yield verify_checks.twins_agree(summary, "wall_s")
    yield verify_checks.profile_holds(measured, predicted, "model_s")
    yield _against_estimate(study, record)

    why_no_energy = [
        caveat["facts"]["reason"] for caveat in summary["caveats"] if caveat["kind"] == "no_energy"
    ]
    if why_no_energy:
        for check in CHECKS_OF_ENERGY:
            yield Verdict(check, "left out", why_no_energy[0])
        return
    yield verify_checks.counter_against_samples(attempt_rows(record))
    yield verify_checks.idle_drift(record.blocks)
    yield verify_checks.twins_agree(summary, "net_energy_j")
    yield verify_checks.profile_holds(measured, predicted, "net_energy_j")


def _rows_to_compare(rows: list[Row], tasks: set[str]) -> list[Row]:
    """Return the rows of these tasks. The twin's count as eager's, since it is not predicted."""
    return [
        row | {"arm": row["arm"].removesuffix("-again")} for row in rows if row["task"] in tasks
    ]


def _against_estimate(study: Study, record: Record) -> Verdict:
    """Return how far --card would have been from this card, which is no fault of the run."""
    card = study.card or _known_card_in(record)
    try:
        profile = profile_for(study.model_copy(update={"card": card}))
    except RigError as error:
        return Verdict(verify_checks.ESTIMATE, "left out", str(error))
    if not profile:
        why = "this machine has none of the GPUs that rig cards lists"
        return Verdict(verify_checks.ESTIMATE, "left out", why)
    timed_rows = [row for row in attempt_rows(record) if row["timed"]]
    calls = [record.calls[row["attempt_id"]] for row in timed_rows]
    return verify_checks.estimate_beside(timed_rows, calls, profile)


def _known_card_in(record: Record) -> str | None:
    """Return the name that --card has for the first of the run's GPUs that it knows.

    Without --card, that is the card whose estimate is tested.
    """
    assert record.manifest.setup
    for gpu in record.manifest.setup.details["gpus"].values():
        card = card_named(gpu["name"])
        if card:
            return card
    return None


def _settings_of_same_cache(study: Study, record: Record) -> dict[str, Any]:
    """Return the settings that give a prediction the cache that the run had.

    A difference in hits then shows an error in the model of the cache, and not another setup.
    """
    assert record.manifest.setup
    layout = Layout.from_stored(record.manifest.setup.details["layout"])
    return {
        "engine.args": [RETENTION, str(layout.retention), BATCHED, str(layout.batched_tokens)],
        "engine.block_size": record.manifest.setup.conditions.get("block_size", layout.block_size),
        # vLLM has loose checkpoints from 0.36 on, and only the version can ask for them.
        "engine.version": "0.36.0" if layout.loose_checkpoints else "0.35.0",
        "engine.prefix_caching": study.engine.prefix_caching,
    }
