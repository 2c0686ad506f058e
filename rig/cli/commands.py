"""One function for each command, which hands its flags to a workflow and prints the result.

`main` finds a function by its command's name. Each imports what it alone needs, so that the quick
commands stay quick. A workflow runs with its output sent to standard error, since a user's policy
may print, and standard output must hold only the result.
"""

import gc
import json
import os
import sys
from argparse import Namespace
from contextlib import redirect_stdout
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rig.cli import exit_status
from rig.core.errors import BadInput
from rig.core.terminal import STDERR, plain, say

if TYPE_CHECKING:
    from rig.measure.loop.job import Job
    from rig.results.document import Summary

# Each flag here, by argparse's name for it, is short for --set with this key.
FLAG_SETTINGS = {
    "engine": "engine.kind",
    "url": "engine.url",
    "model": "model",
    "chat_template": "chat_template",
    "tasks": "tasks.source",
    "block_size": "engine.block_size",
    "blocks": "engine.blocks",
    "hosted": "engine.hosted",
    "max_context": "engine.max_context",
    "max_calls": "agent.max_calls",
    "prices": "prices",
    "profile": "profile",
    "card": "card",
    "rho": "protocol.rho",
    "concurrency": "protocol.concurrency",
}

# These commands make millions of small objects, so they collect garbage less often than Python
# would. The unit is new objects between two collections.
PREDICT_GC_THRESHOLD = 20_000
EXPLAIN_GC_THRESHOLD = 200_000


def run(args: Namespace) -> None:
    """Run a study or go on with it. With --dry-run, only print its plan.

    The record and the page go to --out, by default runs/STUDY or a shard's folder in it. The report
    is printed even if spoiled attempts then make the command fail.
    """
    if args.dry_run:
        _print_plan(args)
        return
    if args.loss or args.pilot:
        raise BadInput("--loss and --pilot plan a study, and run nothing. Add --dry-run.")
    from rig.measure.loop.devices import studies_on
    from rig.workflows.runs import folder_of_shard

    job = _study_job(args)
    if args.devices:
        job.cards = studies_on(args.devices, job.study)
    if not args.out:
        args.out = folder_of_shard(job.name, args.shard)
    _finish_and_print(args, job)


def _print_plan(args: Namespace) -> None:
    """Print the tasks and hours that the study needs, for `rig run --dry-run`."""
    from rig.report.terminal.plan import plan_text
    from rig.workflows.planning import plan

    job = _study_job(args, only_to_plan=True)
    with redirect_stdout(STDERR):
        document = plan(job, args.limit, args.loss, args.pilot, args.devices)
    print(_json(document) if args.json else plan_text(document))


def replay(args: Namespace) -> None:
    """Measure policies on recorded turns, with a real engine.

    The record and the page go to --out, by default runs/replay, and the same command resumes there.
    The report is printed even if spoiled attempts then make the command fail.
    """
    from rig.workflows.recorded import make_job

    with redirect_stdout(STDERR):
        job = make_job(args.paths, args.policy, _settings(args), predicting=False)
    _finish_and_print(args, job)


def predict(args: Namespace) -> None:
    """Predict policies on recorded turns. With --against, fail if a saved prediction was better.

    It prints the report, and keeps a record only with --out. Without paths, it reads the logs of
    the user's own agents. --against is for a user's CI, and fails by raising Regression.
    """
    gc.set_threshold(PREDICT_GC_THRESHOLD)
    # It multiplies no matrix worth a pool of threads. This must be set before numpy is imported.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from rig.workflows.recorded import make_job
    from rig.workflows.regression import RegressionCheck

    if args.max_increase and not args.against:
        raise BadInput("--max-increase needs --against, with a prediction saved by --json.")
    check = RegressionCheck(Path(args.against), args.max_increase) if args.against else None
    with redirect_stdout(STDERR):
        job = make_job(_log_paths(args), args.policy, _settings(args), predicting=True)
    summary = _finish_and_print(args, job)
    if check:
        check.enforce(summary)
        say(f"Within the limits against {args.against}.")


def capacity(args: Namespace) -> None:
    """Find how many agents one server can serve, and write the page and the figure."""
    gc.set_threshold(PREDICT_GC_THRESHOLD)
    from rig.report.capacity import print_capacity, write_capacity
    from rig.workflows.capacity import Question, capacity

    question = Question(
        first_token_p95_s=args.first_token_p95,
        cache_gib=args.cache_gib,
        offload_gib=args.offload_gib,
        max_agents=args.max_agents,
        metrics=args.metrics,
        cache_dtypes=args.cache_dtype.split("/"),
        replicas=args.replicas,
    )
    with redirect_stdout(STDERR):
        document = capacity(_log_paths(args), args.policy, _settings(args), question)
    write_capacity(Path(args.out), document)
    if args.json:
        print(_json(document))
    else:
        print_capacity(document, args.details)
    say(f"The report is also a web page, with charts: {Path(args.out, 'capacity.html')}")


def explain(args: Namespace) -> None:
    """Print what lost cache hits cost, why they were lost, and what to change."""
    gc.set_threshold(EXPLAIN_GC_THRESHOLD)
    from rig.report.terminal.explanation import explanation_text
    from rig.workflows.explain import explain_paths

    with redirect_stdout(STDERR):
        document = explain_paths(_log_paths(args), args.policy, _settings(args))
    print(_json(document) if args.json else plain(explanation_text(document, args.top)))


def proxy(args: Namespace) -> None:
    """Record an agent's calls until the user stops the proxy, and then print their report."""
    from rig.workflows.proxy import proxy

    with redirect_stdout(STDERR):
        results = proxy(
            args.upstream,
            args.policy,
            Path(args.out),
            text=not args.no_text,
            port=args.port,
            gpu=args.gpu,
            prices=args.prices,
            expiry=args.expiry,
            max_context=args.max_context,
        )
    _print_summary(args, results.summary)


def prepare(args: Namespace) -> None:
    """Fetch a study's weights and images, and build its indexes."""
    from rig.report.terminal.plan import prepared_text
    from rig.workflows.runs import prepare

    document = prepare(_study_job(args))
    print(_json(document) if args.json else prepared_text(document))


def doctor(args: Namespace) -> int:
    """Check a study, or else only the machine, and print each finding as soon as it is known.

    A failed check of the card or the study skips the rest. Otherwise the engine is started once,
    unless that needs a large download.
    """
    from rig.core.checklist import Checklist, Finding
    from rig.report.terminal.checks import check_line
    from rig.settings.load import load_study
    from rig.workflows.doctor import examine_machine, examine_study

    findings_stream = STDERR if args.json else sys.stdout

    def show(finding: Finding) -> None:
        """Print a finding at once, since the later checks can take long."""
        print(check_line(vars(finding)), file=findings_stream, flush=True)

    checks = Checklist(stop_at_failure=False, show=show)
    if args.study:
        study = load_study(args.study, _settings(args), args.policy, args.agent)
        examine_study(study, lambda: _study_job(args), checks)
    elif _settings(args) or args.policy or args.agent or args.limit:
        raise BadInput("these flags change a study. Name the study too, as in: rig doctor demo")
    else:
        examine_machine(checks)
    if args.json:
        findings = [vars(finding) for finding in checks.findings]
        print(_json({"passed": checks.passed, "checks": findings}))
    else:
        print(
            "No check failed, so you can go on to rig run."
            if checks.passed
            else "Mend what failed, and run this again."
        )
    return exit_status.DONE if checks.passed else exit_status.FAILED


def verify(args: Namespace) -> int:
    """Test the rig's figures on this card, engine and model, and fail if any check does."""
    from rig.report.terminal.checks import verification_outcome, verification_text
    from rig.workflows.verify import verify

    with redirect_stdout(STDERR):
        document = verify(args.study, _settings(args), args.minutes, Path(args.out))
    print(_json(document) if args.json else verification_text(document))
    say(verification_outcome(document, args.out))
    return exit_status.DONE if document["passed"] else exit_status.FAILED


def report(args: Namespace) -> None:
    """Print a stored run's report, and write its page and its tables if they are asked for."""
    from rig.report.api import load

    if args.show and not args.export:
        raise BadInput("--show chooses the arms of exported figures. Add --export DIR.")
    results = load(
        *args.folders,
        baseline=args.baseline,
        intervals=args.intervals,
        prices=args.prices,
        profile=args.profile,
    )
    if args.html:
        results.write_html(args.html)
    if args.export:
        results.export(args.export, args.show)
    _print_summary(args, results.summary)


def bundle(args: Namespace) -> None:
    """Pack a run into a zip file, and say what was removed from it."""
    from rig.report.terminal.bundles import bundle_text
    from rig.workflows.bundle import bundle

    folder = Path(args.folder)
    out = Path(args.out or f"{folder.resolve().name}.zip")
    about = bundle(folder, out, text=not args.no_text)
    if args.json:
        print(_json({"file": str(out)} | about))
    say(bundle_text(out, about))


def repeat(args: Namespace) -> int:
    """Run a bundle's study again, and fail if counts that should be the same are not."""
    from rig.report.answer.repeat import repeated_text
    from rig.report.terminal.bundles import will_run_text
    from rig.workflows.overrides import without_task_ids
    from rig.workflows.repeat import repeat

    def allowed(things_to_run: list[str]) -> bool:
        """Say what the bundle would run. That needs --yes, since it may be a stranger's code."""
        say(will_run_text(things_to_run))
        return args.yes or not things_to_run

    settings = without_task_ids(_settings(args))
    with redirect_stdout(STDERR):
        comparison = repeat(Path(args.bundle), Path(args.out), args.inputs, settings, allowed)
    print(_json(comparison) if args.json else plain("\n".join(repeated_text(comparison))))
    if comparison["same_counts"] is None:
        return exit_status.BAD_INPUT
    if comparison["expected_same"] and not comparison["same_counts"]:
        return exit_status.FOUND_DIFFERENCE
    return exit_status.DONE


def calibrate(args: Namespace) -> None:
    """Measure an engine's seconds and joules for a call, and print the profile fitted to them."""
    from rig.report.terminal.calibration import profile_text
    from rig.workflows.calibration import calibrate

    with redirect_stdout(STDERR):
        profile = calibrate(args.paths, Path(args.out), args.minutes, _settings(args))
    document = profile.model_dump() | {"ratio": profile.ratio}
    print(_json(document) if args.json else plain(profile_text(document, args.out)))


def policies(args: Namespace) -> None:
    """List the built-in policies and their settings."""
    from rig.policies.spec import describe_built_in
    from rig.report.terminal.listings import policies_text

    built_in = describe_built_in()
    print(_json({"policies": built_in}) if args.json else policies_text(built_in))


def cards(args: Namespace) -> None:
    """List the GPUs that --card knows."""
    from rig.measure.cards.estimate import usual_watts
    from rig.measure.cards.sheets import bundled_sheets
    from rig.report.terminal.listings import cards_text

    sheets = [
        {"card": name} | sheet.model_dump() | usual_watts(sheet)
        for name, sheet in bundled_sheets().items()
    ]
    print(_json({"cards": sheets}) if args.json else cards_text(sheets))


def grade(args: Namespace) -> None:
    """Grade the patches that a run left ungraded, and print each arm's grades."""
    from rig.report.terminal.plan import grades_text
    from rig.workflows.overrides import without_task_ids
    from rig.workflows.runs import grade

    results = grade(Path(args.folder), without_task_ids(_settings(args)))
    if args.json or args.details:
        _print_summary(args, results.summary)
    else:
        print(grades_text(results.summary, args.folder))


def breakeven(args: Namespace) -> None:
    """Print the break-even between two pairs of token totals."""
    from rig.results.breakeven import breakeven

    contrast = breakeven(args.baseline, args.policy)
    if args.json:
        print(_json(contrast))
        return
    from rig.report.terminal.breakeven import breakeven_text

    print(breakeven_text(contrast, args.baseline, args.policy))


def _study_job(args: Namespace, only_to_plan: bool = False) -> "Job":
    """Return the job for the study that the arguments name."""
    from rig.workflows.runs import make_job

    with redirect_stdout(STDERR):
        return make_job(
            args.study,
            args.policy,
            _settings(args),
            args.limit,
            args.shard,
            only_to_plan,
            args.agent,
        )


def _finish_and_print(args: Namespace, job: "Job") -> "Summary":
    """Run the job and print its report, even if it then fails because attempts were cut short.

    `finish` writes or resumes the run's folder. The summary is returned for --against to check.
    """
    from rig.measure.loop.deadline import next_time
    from rig.workflows.finish import PAGE_FILE, Incomplete, finish, folder_of

    until = getattr(args, "until", None)  # Only `rig run` has this flag.
    until_s = next_time(until, datetime.now()) if until else None
    try:
        with redirect_stdout(STDERR):
            results = finish(job, args.out, until_s)
    except Incomplete as incomplete:
        _print_summary(args, incomplete.results.summary)
        raise
    _print_summary(args, results.summary)
    if folder := folder_of(job, args.out):
        say(f"The report is also a web page: {folder / PAGE_FILE}")
    return results.summary


def _log_paths(args: Namespace) -> list[str]:
    """Return the paths that were given, or else those of the logs of the user's own agents."""
    from rig.logs.homes import own_logs

    return args.paths or own_logs()


def _settings(args: Namespace) -> dict[str, Any]:
    """Return the settings that the command's flags override. No command has all of the flags."""
    from rig.workflows.overrides import gather_overrides

    # A command that takes recordings borrows settings from --study. Others run their study whole.
    takes_recordings = "paths" in args
    has_real_engine = "engine" in args
    return gather_overrides(
        {key: getattr(args, flag, None) for flag, key in FLAG_SETTINGS.items()},
        borrowed_study=args.study if takes_recordings else None,
        predicting=not has_real_engine,
        live_folder=getattr(args, "live", None),
        assignments=args.set,
    )


def _print_summary(args: Namespace, summary: "Summary") -> None:
    """Print a run's report. With --json, its warnings are also said on standard error."""
    if args.json:
        print(_json(summary))
        for warning in summary["warnings"]:
            say(f"Warning: {warning}")
        return
    from rig.report.terminal.details import print_report

    print_report(summary, args.details)


def _json(document: object) -> str:
    """Format a result for --json. NaN is refused: it is not JSON, and an unknown is None."""
    return json.dumps(document, indent=2, allow_nan=False)
