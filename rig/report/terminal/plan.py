"""Words the steps around a run: `rig run --dry-run`, `rig prepare` and `rig grade`."""

import shlex
from typing import Any

from rig.core.grammar import counted, listed
from rig.core.terminal import plain, wrapped
from rig.report.glossary import ABOUT_COMPACT
from rig.report.tables.text import cell
from rig.results.document import Summary
from rig.results.figures import FIGURES


def plan_text(plan: dict[str, Any]) -> str:
    """Return a plan's answer, followed by its arms, assumptions, notes and warnings."""
    power = plan["power"]
    arms = listed(plan["arms"])
    tasks = counted(len(plan["tasks"]), "tasks")
    lines = [*wrapped(power["sentence"]), ""]
    lines += wrapped(f"It runs {arms} on {tasks}, with {plan['model']}.")
    points = [f"Warning: {warning}" for warning in plan["warnings"]]
    points += [*power["assumptions"], *plan["notes"]]
    if "compact" in plan["arms"]:
        points.append(ABOUT_COMPACT)
    for point in points:
        lines += wrapped(point, "- ")
    return plain("\n".join(lines))


def prepared_text(prepared: dict[str, Any]) -> str:
    """Return what `rig prepare` fetched and built."""
    lines = ["The study is ready, and rig run needs to fetch nothing more."]
    if prepared["model_revision"]:
        lines.append(f"The model is at revision {prepared['model_revision']}.")
    if prepared["images"]:
        lines.append(f"{counted(len(prepared['images']), 'container images are')} here.")
    if prepared["preloads"]:
        tasks = counted(len(prepared["preloads"]), "tasks")
        lines.append(f"The code to preload was found for {tasks}, in {prepared['index_s']:,.0f} s.")
    if prepared.get("installed"):
        lines.append(f"Installed: {', '.join(prepared['installed'])}.")
    return plain("\n".join(lines))


def grades_text(summary: Summary, folder: str) -> str:
    """Return a line on each arm's grades, and the command that gives the verdicts."""
    lines = []
    for arm in summary["arms"]:
        if arm["score"] is not None:
            grades = f"a mean score of {cell(FIGURES['score'], arm)}"
        elif arm["resolved"] is not None:
            grades = f"{arm['resolved']} of {arm['attempts']} attempts passed their task's tests"
        else:
            grades = "not every attempt has a grade"
        lines.append(f"  {arm['name']}: {grades}")
    if summary["source"] == "scripted":
        lines.append("A script wrote these patches, so they say nothing of a policy's quality.")
    return plain("\n".join([*lines, f"Next: rig report {shlex.quote(folder)}"]))
