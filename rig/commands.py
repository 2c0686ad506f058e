"""What each command does. Each imports what it alone needs, so that the quick ones stay quick."""

import json
import sys
from argparse import Namespace
from contextlib import redirect_stdout
from typing import Any

from rig.errors import BadInput
from rig.report.plain import plain

FLAG_SETTINGS = {
    "engine": "engine.kind",
    "url": "engine.url",
    "model": "model",
    "chat_template": "chat_template",
    "tasks": "tasks.source",
    "max_calls": "agent.max_calls",
}


def run(args: Namespace) -> None:
    from rig.api import Incomplete, finish, make_job

    try:
        with redirect_stdout(sys.stderr):  # a user's policy may print
            job = make_job(args.study, args.policy, _settings(args), args.limit)
            results = None if args.dry_run else finish(job, args.out)
    except Incomplete as incomplete:
        _show(args, incomplete.results.summary)
        raise
    if results:
        _show(args, results.summary)
        return
    arms = [arm.name for arm in job.study.arms]
    plan = {
        "source": job.workload.source,
        "model": job.study.model,
        "engine": job.study.engine.kind,
        "tasks": job.tasks,
        "arms": arms,
        "attempts": len(job.tasks) * len(arms),
    }
    lines = (f"{k}: {', '.join(v) if isinstance(v, list) else v}" for k, v in plan.items())
    print(_json(plan) if args.json else plain("\n".join(lines)))


def report(args: Namespace) -> None:
    from rig.results import load

    _show(args, load(args.folder, baseline=args.baseline).summary)


def breakeven(args: Namespace) -> None:
    from rig.stats.breakeven import breakeven

    contrast = breakeven(args.baseline, args.policy)
    if args.json:
        print(_json(contrast))
        return
    from rig.report.sentences import sentence

    print(sentence(contrast | {"name": "The policy"}))
    if contrast["rho_star"] is not None:
        print(
            f"ρ* = {contrast['rho_star']:.4f} (ΔP = {contrast['delta_prompt_tokens']:,.0f}, "
            f"ΔC = {contrast['delta_cached_tokens']:,.0f})"
        )


def _settings(args: Namespace) -> dict[str, Any]:
    from rig.files import parse_yaml

    given = {key: getattr(args, flag, None) for flag, key in FLAG_SETTINGS.items()}
    settings = {key: value for key, value in given.items() if value is not None}
    if "tasks.source" in settings:
        settings["tasks.ids"] = []  # the study's ids name tasks of its own source
    for item in args.set:
        key, equals, value = item.partition("=")
        if not equals:
            raise BadInput(f"--set {item}: write KEY=VALUE, as in agent.max_calls=20.")
        settings[key.strip()] = parse_yaml(value, f"--set {key}")
    return settings


def _show(args: Namespace, summary: dict[str, Any]) -> None:
    if not args.json:
        from rig.report.terminal import print_report

        print_report(summary)
        return
    print(_json(summary))
    for warning in summary["warnings"]:
        print(f"Warning: {plain(warning)}", file=sys.stderr)


def _json(document: object) -> str:
    return json.dumps(document, indent=2, allow_nan=False)
