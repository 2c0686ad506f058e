"""Lays the report out on one screen: the answer, a table, what would change it, the next command.

An *expected* figure adds the work that a live agent would redo to the figure on fixed turns, where
the agent takes the same steps under every arm.

The source "measured" means a live model. Scripted and replayed runs are measured too, but their
turns are fixed, so they show nothing of quality.
"""

import re
from functools import partial

from rig.core import terminal
from rig.core.grammar import counted
from rig.report.answer.agents import about_own_breaks
from rig.report.answer.break_evens import ASIDE
from rig.report.answer.comparisons import about_elsewhere, about_progress
from rig.report.answer.trial import trial_rows
from rig.report.glossary import WHAT_COMPACT_DOES
from rig.report.notes.wording import condensed_warnings, part_of_answer
from rig.report.tables.text import (
    AGENT_COLUMNS,
    agent_rows,
    cell,
    has_model_time_only,
    in_order,
    load_label,
    outcome,
    tasks_behind,
)
from rig.report.terminal.layout import Rows, aligned, legend
from rig.results.document import Arm, Point, Summary, Sweep, difference
from rig.results.figures import EXPECTED, UNKNOWN, Compared, Key, figure

MOST_LINES = 25
USUAL_ROWS = 4  # These are a heading and three arms.
FIRST_DOUBTS = 2  # So many of the recommendation's doubts go before the notes.
MOST_ARMS = 8
LONGEST_REASON = 120  # characters
SHOWN_AS_KJ_FROM_J = 10_000
SHORT_HEADINGS = {
    "facts_kept": "Facts kept",
    "uncached_tokens": "Prefill",
    "prompt_tokens": "Prompt",
    "net_energy_j": "Energy",
    "wall_s": "Wall time",
    "first_token_s": "First token",
}
# The legend has these meanings of the columns. {figure} is the one that the advice goes by.
MEANINGS = {
    "Energy": "What the GPU used above its idle power.",
    "Model time": "The time of the model's calls, without the agent's commands.",
    "Change": "The change in {figure} against {baseline}.",
    "With rereading": "The same, plus predicted calls to get back lost text. The advice uses it.",
    "Quality": "Whether it does the tasks as well as {baseline}.",
    "Resolved": "The attempts whose patch passed the task's tests.",
    "Facts kept": "Of the names and paths that the agent read and later used, those not dropped.",
    "Prefill": "The prompt tokens that missed the cache.",
    "Prompt": "All prompt tokens sent.",
    "First token": "How long a call waited for its first token, on average.",
    "Repeats": "The share of tool calls that the agent had made before.",
    "Errors": "The requests to the model that failed, or for which the policy failed.",
}
ON_SAME_STEPS = "The change in {figure} against {baseline}, if the agent takes the same steps."
AFTER_A_SCRIPT = (
    "Next: rig explain for your own agent's logs, or rig run gpu-24gb for a live model."
)
AFTER_KEEPING = "For other policies to try, see rig policies."
GLOSSES = {"eager": "full history", "compact": "no summary"}
ENDS_OF_RHO: dict[float | None, str] = {0: "no cache", 1: "no hit lost"}
TRIAL_CAPTION = "Changes are per conversation, against {}. Brackets hold 95% intervals."
# The last of these are the first to be left out of a narrow screen.
OTHER_COSTS: list[Key] = [
    "cost",
    "wall_s",
    "net_energy_j",
    "uncached_tokens",
    "prompt_tokens",
    "first_token_s",
]


def brief(summary: Summary, width: int = terminal.WIDTH) -> list[str]:
    """Return the lines of the screen. The points beneath the table get what room is left.

    A command prints this unless `--details` is given. The first point is shown even without room.
    """
    wrapped = partial(terminal.wrapped, width=width)
    advice = summary["recommendation"]
    rows, caption = _table(summary)
    table = aligned(rows, width)
    meanings = legend(_meanings(summary, table[0]), width)
    top = [*wrapped(advice["answer"]), "", *table, *wrapped(caption), *meanings, ""]
    estimate = wrapped(about_elsewhere(summary["estimate"]), "- ") if summary["estimate"] else []
    end = _next_step(summary)

    warnings = [f"Warning: {text}" for text in condensed_warnings(summary["caveats"])]
    # A long table makes the screen longer, and does not push out the warnings.
    extra_rows = max(0, len(rows) - USUAL_ROWS)
    room = MOST_LINES + extra_rows - len(top) - len(estimate) - len(end) - 1  # for --details
    middle: list[str] = []
    shown = 0
    for point in [*warnings, *_other_points(summary)]:
        lines = wrapped(point, "- ")
        if middle and len(middle) + len(lines) > room:
            break
        middle += lines
        shown += 1
    more = "every figure and the notes"
    if shown < len(warnings):
        more = f"{counted(len(warnings) - shown, 'more warnings')}, {more}"
    pointers = f"For {more}, add --details."
    if advice["advice"] == "keep" and not end and shown >= len(warnings):
        pointers += f" {AFTER_KEEPING}"
    return [*top, *estimate, *middle, pointers, *end]


def _meanings(summary: Summary, heading_line: str) -> dict[str, str]:
    """Return what each term of the table means, for the columns that fit the screen."""
    headings = re.split(r"\s{2,}", heading_line)
    known = MEANINGS
    if summary["source"] != "measured":
        known = MEANINGS | {"Change": ON_SAME_STEPS}
    if summary["agents"] and not summary["sweep"]:
        known = AGENT_COLUMNS
    names = {"figure": figure(summary["ranked_by"]).name, "baseline": summary["baseline"]}
    meanings = {term: known[term].format(**names) for term in headings if term in known}
    if any(arm["policy"].partition(":")[0] == "compact" for arm in summary["arms"]):
        meanings["compact"] = WHAT_COMPACT_DOES
    return meanings


def _next_step(summary: Summary) -> list[str]:
    """Return the last line, if there is a command to go on with."""
    advice = summary["recommendation"]
    if advice["next"]:
        return [f"Next: {advice['next']}"]
    return [AFTER_A_SCRIPT] if summary["source"] == "scripted" else []


def _other_points(summary: Summary) -> list[str]:
    """Return what else could change the answer, the gravest first."""
    points = list(about_progress(summary))
    invalid = summary["invalid"]
    if invalid and not summary["proxied"]:  # A proxy warns of its own.
        reason = str(invalid[0]["reason"]).partition("\n")[0][:LONGEST_REASON]
        points.append(f"{counted(len(invalid), 'attempts are')} invalid, and not counted: {reason}")
    doubts = [doubt for doubt in summary["recommendation"]["doubts"] if not doubt.startswith(ASIDE)]
    notes = [*about_own_breaks(summary), *part_of_answer(summary["caveats"])]
    return [*points, *doubts[:FIRST_DOUBTS], *notes, *doubts[FIRST_DOUBTS:]]


def _table(summary: Summary) -> tuple[Rows, str]:
    """Return the table that suits this run, and its caption."""
    if summary["trial"]:
        # The last column is the plain mean cost, whose ratio is not the estimated change.
        rows = [row[:-1] for row in trial_rows(summary["trial"])]
        return rows, TRIAL_CAPTION.format(summary["baseline"])

    if summary["agents"] and not summary["sweep"]:
        return agent_rows(summary), f"Figures are {tasks_behind(summary)}."

    # The baseline comes first, and the others keep their order by rank.
    arms = sorted(in_order(summary), key=lambda arm: arm["name"] != summary["baseline"])
    recommended = summary["recommendation"]["arm"]
    shown_arms = arms[:MOST_ARMS]
    shown_arms += [arm for arm in arms[MOST_ARMS:] if arm["name"] == recommended]

    if summary["sweep"] and len(arms) > 1:
        rows, caption = _sweep_table(summary, summary["sweep"], shown_arms[1:])
    else:
        rows, caption = _arms_table(summary, shown_arms)
    if len(shown_arms) < len(arms):
        caption += f" {counted(len(arms) - len(shown_arms), 'policies are')} not shown."
    return rows, caption


def _sweep_table(summary: Summary, sweep: Sweep, arms: list[Arm]) -> tuple[Rows, str]:
    """Return a table of each arm's change in expected cost at each load, and its caption.

    `arms` lacks the baseline, which has no change against itself.
    """
    ranked_by = summary["ranked_by"]
    swept = sweep["over"]
    points = sweep["points"]
    rows = [["Policy", *(_load_heading(swept, point[swept]) for point in points)]]
    for arm in arms:
        changes = [_change(point, arm["name"], EXPECTED[ranked_by]) for point in points]
        rows.append([arm["name"], *changes])
    caption = (
        f"Each figure is the change in {figure(ranked_by).name} against {summary['baseline']}."
    )
    if summary["source"] != "measured":
        caption += " It includes rereading: the calls predicted to get back text that a policy hid."
    return rows, caption


def _load_heading(swept: str, load: float | None) -> str:
    label = load_label(swept, load)
    return f"{label} ({ENDS_OF_RHO[load]})" if swept == "rho" and load in ENDS_OF_RHO else label


def _arms_table(summary: Summary, arms: list[Arm]) -> tuple[Rows, str]:
    """Return a table of these arms' main figures at the run's one load, and its caption."""
    ranked_by = summary["ranked_by"]
    expected = EXPECTED[ranked_by]
    # Logs are one person's real work, so their sum means something. Tasks are a sample.
    is_real_work = summary["recordings"] or summary["proxied"]
    attempt_counts = {arm["attempts"] for arm in summary["arms"]}
    if is_real_work and len(attempt_counts) == 1:
        attempts = arms[0]["attempts"]
        caption = f"Amounts are totals of {counted(attempts, 'conversations')}."
    else:
        attempts = 1
        caption = f"Amounts are means for one attempt at a task, {tasks_behind(summary)}."

    def amounts(key: Key) -> list[str]:
        return [_amount(summary, arm, key, attempts) for arm in arms]

    columns = {"Policy": [_label(summary, arm) for arm in arms]}
    columns[_heading(summary, ranked_by)] = amounts(ranked_by)
    if summary["contrasts"]:
        columns["Change"] = [_change(summary, arm["name"], ranked_by) for arm in arms]
    if any(arm[ranked_by] != arm[expected] for arm in summary["arms"]):
        columns["With rereading"] = [_change(summary, arm["name"], expected) for arm in arms]
    outcomes = [outcome(summary, arm["name"]) for arm in arms]
    if any(outcomes):
        columns["Quality"] = outcomes
    for key in _other_figures(summary):
        if any(arm[key] is not None for arm in arms):
            columns[_heading(summary, key)] = amounts(key)

    body = [list(row) for row in zip(*columns.values(), strict=True)]
    return [list(columns), *body], caption


def _other_figures(summary: Summary) -> list[Key]:
    """Return the figures that may follow the ranked one, from left to right."""
    keys: list[Key] = []
    if len(summary["arms"]) > 1:
        keys.append("facts_kept")
    if summary["source"] == "measured":
        keys += ["score", "resolved"]
    keys += OTHER_COSTS
    return [key for key in keys if key != summary["ranked_by"]]


def _label(summary: Summary, arm: Arm) -> str:
    """Return an arm's name, marked if it is the logs' own, or does not say what it does."""
    if summary["as_it_ran"] and arm["policy"] == "eager":
        return f"{arm['name']} (as it ran)"
    if arm["name"] == arm["policy"] and arm["name"] in GLOSSES:
        return f"{arm['name']} ({GLOSSES[arm['name']]})"
    return arm["name"]


def _heading(summary: Summary, key: Key) -> str:
    """Return a figure's short heading. It has a unit only if that is too long for the cells."""
    shown = figure(key, summary["prices"])
    if key == "wall_s" and has_model_time_only(summary):
        return "Model time"
    heading = SHORT_HEADINGS.get(key, shown.label)
    if shown.unit == "input-token equivalents":
        heading += ", in input tokens"
    return heading


def _amount(summary: Summary, arm: Arm, key: Key, attempts: int) -> str:
    """Return an arm's figure with its unit, as a total over so many attempts if it adds up."""
    shown = figure(key, summary["prices"])
    value = arm[key]
    if value is None or key in ("facts_kept", "score"):
        return cell(shown, arm)
    if key == "resolved":
        return f"{value} of {arm['attempts']}"
    if key != "first_token_s":
        value *= attempts
    if shown.unit == "J" and value >= SHOWN_AS_KJ_FROM_J:
        return f"{value / 1000:,.0f} kJ"
    if key == "uncached_tokens" and arm["uncached_is_lower_bound"]:
        return f"≥{shown.number(value)}"
    if shown.unit in ("", "input-token equivalents"):
        return shown.number(value)
    return shown.amount(value)


def _change(point: Point, name: str, key: Compared) -> str:
    """Return an arm's change against the baseline in percent, or nothing if it is not compared."""
    for contrast in point["contrasts"]:
        if contrast["name"] == name:
            change = difference(contrast, key)
            if change.delta is None or not change.baseline:
                return UNKNOWN
            return f"{change.delta / change.baseline:+.1%}"
    return ""
