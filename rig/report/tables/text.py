"""Builds a run's tables as rows of text, for the terminal and for exports.

The first row of each table is its header. ρ is the share of the hits that a cache still serves.

An arm has no rank if its cost is unknown or it did less work than the others. A task is *timed* if
its seconds and joules can be trusted.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, cast

from rig.core.grammar import counted
from rig.record.schema import CRASHED
from rig.results.document import Arm, Summary, Sweep, difference
from rig.results.figures import EXPECTED, FIGURES, UNKNOWN, Compared, Figure, Key, figure

QUALITY: tuple[Key, ...] = ("facts_kept", "corrections_kept", "reasons_kept")
BESIDE_RANK: tuple[Key, ...] = ("peak_prompt_tokens", *QUALITY, "resolved", "score")
UNDER_LOAD: list[Key] = [
    "achieved_rho",
    "uncached_tokens",
    "cost",
    "wall_s",
    "first_token_median_s",
    "first_token_p95_s",
    "attempts_per_hour",
    "net_energy_j",
    "preemptions",
]
# For these figures a zero is a finding, so it does not count as an empty cell.
SHOWN_WHEN_ZERO: tuple[Key, ...] = (*QUALITY, "coverage", "score", "uncached_tokens")
SWEPT_HEADINGS = {"rho": "ρ set", "concurrency": "At once", "blocks": "Blocks"}
# Each of these shares is of the count that an arm has under the other key.
DENOMINATORS = {
    "facts_kept": "used_facts",
    "corrections_kept": "corrections",
    "reasons_kept": "reasons",
}
FEWEST_FOR_A_SHARE = 10  # A share of fewer things is shown as "3 of 4".
STATUS_BY_LABEL = {
    "Hit the call cap": "LimitsExceeded",
    "Hit the time cap": "TimeExceeded",
    "Filled the context": "ContextOverflow",
    "The agent failed": "AgentFailed",
    "The policy crashed": CRASHED,
}
PER_RESOLVED_HEADINGS: dict[Compared, str] = {
    "cost": "Cost/resolved",
    "net_energy_j": "J/resolved",
    "wall_s": "s/resolved",
}
AGENT_COLUMNS = {
    "Resolved": "The attempts that passed the task's tests.",
    "Cost/resolved": "The cost of all attempts, divided by the tasks resolved.",
    "J/resolved": "The GPU's joules above idle in all attempts, divided by the tasks resolved.",
    "s/resolved": "The seconds of all attempts, divided by the tasks resolved.",
    "Prefill": "The prompt tokens that missed the cache, in an attempt.",
    "First prompt": "The tokens of an attempt's first prompt.",
    "Own breaks": "The calls in an attempt at which the agent broke its own cache.",
    "Quality": "Whether a policy does the tasks as well as its agent's first policy.",
}
RATIO_HEADINGS = ("x baseline", "x with rereading")
OUTCOMES = {"pass": "as good", "worse": "worse", None: "not yet decided"}


def cell(shown: Figure, arm: Arm) -> str:
    """Return an arm's value of a figure as text, with its margin if it has one.

    The terminal, the page and the exports share it, so that they write a figure alike.
    """
    value = arm[shown.key]
    if value is None:
        return UNKNOWN
    fields = cast(dict[str, Any], arm)
    if shown.key in DENOMINATORS:
        count = fields.get(DENOMINATORS[shown.key]) or 0
        if 0 < count < FEWEST_FOR_A_SHARE:
            return f"{value * count:.0f} of {count:.0f}"
    text = shown.number(value)
    if shown.key == "uncached_tokens" and arm["uncached_is_lower_bound"]:
        text = f"≥{text}"
    if bounds := fields.get(f"{shown.key}_ci"):
        text += f" ± {shown.number(bounds[1] - value)}"
    return text


def heading_of(summary: Summary, shown: Figure) -> str:
    """Return a figure's heading, marked if its seconds or joules come from a card's data sheet."""
    if summary["estimated_for"] and shown.unit in ("s", "J"):
        return f"{shown.heading} (estimated)"
    return shown.heading


def load_label(swept: str, load: float | None) -> str:
    """Return one load of a sweep in words, such as "8 agents". None is an unlimited cache."""
    if load is None:
        return "no limit"
    if swept == "rho":
        return f"ρ = {load:g}"
    return counted(int(load), "agents" if swept == "concurrency" else "blocks")


def outcome(summary: Summary, name: str) -> str:
    """Return the verdict on an arm's quality, or nothing if it has no graded pairs.

    It fills the column Quality, on the screen, on the page and in the exports.
    """
    agents = summary["agents"]
    # Among several agents, a policy is judged against its own agent's first arm.
    for contrast in agents["policies"] if agents else summary["contrasts"]:
        if contrast["name"] == name and contrast["graded_pairs"]:
            return OUTCOMES[contrast["decision"]]
    return ""


def tasks_behind(summary: Summary) -> str:
    """Return how many tasks the means rest on, as the end of a sentence.

    The tables' captions give it, since seconds and joules may rest on fewer tasks than counts do.
    """
    tasks = [arm["tasks"] for arm in summary["arms"]]
    timed_tasks = [arm["timed_tasks"] for arm in summary["arms"]]
    text = f"over {_range_of_tasks(tasks)}"
    if any(timed_tasks) and timed_tasks != tasks:
        text += f", and for seconds and joules over {_range_of_tasks(timed_tasks)}"
    return text


def _range_of_tasks(tasks: list[int]) -> str:
    """Return the arms' numbers of tasks as "8 tasks", or as "6 to 8 tasks" if they differ."""
    most = counted(max(tasks), "tasks")
    return most if min(tasks) == max(tasks) else f"{min(tasks):,} to {most}"


def rho_text(rho: float) -> str:
    """Return ρ with two decimals, or with four where two would round it to 0 or 1.

    A break-even of 0 or 1 would read as if there were none.
    """
    is_clear_of_0_and_1 = 0.005 <= abs(rho) < 0.995 or rho > 1.005
    return f"{rho:.2f}" if is_clear_of_0_and_1 else f"{rho:.4f}"


def in_order(summary: Summary) -> list[Arm]:
    """Return the arms from best to worst, as the recommendation has them.

    The recommended arm is first. The others go by their expected cost, but an arm that did worse on
    the tasks follows those that did not, and one without a rank comes last.
    """
    recommended = summary["recommendation"]["arm_at_first_load"]
    expected = EXPECTED[summary["ranked_by"]]

    def standing(arm: Arm) -> tuple[bool, bool, bool, float]:
        did_worse = outcome(summary, arm["name"]) == OUTCOMES["worse"]
        cost = (arm[expected] or arm[summary["ranked_by"]] or 0) if arm["rank"] else math.inf
        return not arm["rank"], arm["name"] != recommended, did_worse, cost

    return sorted(summary["arms"], key=standing)


def with_rereading(summary: Summary) -> list[Compared]:
    """Return the figure that the advice goes by, if rereading sets it apart from the ranked."""
    ranked_by = summary["ranked_by"]
    expected = EXPECTED[ranked_by]
    differs = any(arm[ranked_by] != arm[expected] for arm in summary["arms"])
    return [expected] if differs else []


def has_model_time_only(summary: Summary) -> bool:
    """Tell whether a prediction's wall time lacks the pauses for commands, as one agent's does."""
    times = [(arm["wall_s"], arm["model_s"]) for arm in summary["arms"] if arm["wall_s"]]
    are_equal = all(wall_s == model_s for wall_s, model_s in times)
    return summary["source"] == "predicted" and bool(times) and are_equal


def tables(summary: Summary) -> dict[str, list[list[str]]]:
    """Return the tables that this run calls for, by name.

    The terminal prints them, and `--export` writes each to files of its name.
    """
    by_name = {"table": table_rows(summary)}
    if summary["contrasts"]:
        by_name["ranking"] = ranking_rows(summary)
    if summary["agents"]:
        by_name["agents"] = agent_rows(summary)
    if summary["sweep"]:
        by_name["sweep"] = sweep_rows(summary["sweep"], with_rereading(summary))
    if summary["estimate"]:
        by_name["estimate"] = _estimate_rows(summary["estimate"])
    return by_name


def agent_rows(summary: Summary) -> list[list[str]]:
    """Return the table that compares agents: what each arm resolved, and what that cost.

    A column of which nothing is known is left out, as that of joules is without a card.
    """
    arms = summary["arms"]
    columns = {
        "Arm": [arm["name"] for arm in arms],
        "Resolved": [_resolved_of(arm) for arm in arms],
    }
    for key, heading in PER_RESOLVED_HEADINGS.items():
        shown = figure(key, summary["prices"])
        columns[heading] = [shown.number(arm["per_resolved"][key]) for arm in arms]
    columns["Prefill"] = [cell(FIGURES["uncached_tokens"], arm) for arm in arms]
    columns["First prompt"] = [cell(FIGURES["first_prompt_tokens"], arm) for arm in arms]
    columns["Own breaks"] = [_own_breaks_of(arm) for arm in arms]
    columns["Quality"] = [outcome(summary, arm["name"]) for arm in arms]
    known = {heading: cells for heading, cells in columns.items() if set(cells) - {UNKNOWN, ""}}
    return [list(known), *map(list, zip(*known.values(), strict=True))]


def agents_caption(summary: Summary) -> str:
    """Return what the columns of `agent_rows` mean."""
    headings = agent_rows(summary)[0]
    meanings = [f"{term}: {AGENT_COLUMNS[term]}" for term in headings if term in AGENT_COLUMNS]
    return " ".join([f"Figures are {tasks_behind(summary)}.", *meanings])


def _resolved_of(arm: Arm) -> str:
    return UNKNOWN if arm["resolved"] is None else f"{arm['resolved']} of {arm['attempts']}"


def _own_breaks_of(arm: Arm) -> str:
    if arm["own_breaks"] is None:
        return UNKNOWN
    return f"{sum(cause['calls'] for cause in arm['own_breaks']):.1f}"


def _estimate_rows(estimate: dict[str, Any]) -> list[list[str]]:
    """Return the table of each arm's estimated seconds and joules on another card and model."""
    columns = [FIGURES["model_s"], FIGURES["energy_j"]]
    rows = [["Arm", *(column.heading for column in columns)]]
    for arm in estimate["arms"]:
        rows.append([arm["name"], *(cell(column, arm) for column in columns)])
    return rows


def sweep_rows(sweep: Sweep, further: Sequence[Key] = ()) -> list[list[str]]:
    """Return a row for each arm at each load, without the columns that are all zero or unknown."""
    swept = sweep["over"]
    arms = [arm for point in sweep["points"] for arm in point["arms"]]
    columns = [FIGURES[key] for key in (*further, *UNDER_LOAD) if any(arm[key] for arm in arms)]
    rows = [[SWEPT_HEADINGS[swept], "Arm", *(column.heading for column in columns)]]
    for point in sweep["points"]:
        for arm in point["arms"]:
            cells = [cell(column, arm) for column in columns]
            rows.append([f"{point[swept]:g}", arm["name"], *cells])
    return rows


def table_rows(summary: Summary) -> list[list[str]]:
    """Return the full table: a header, then a row for each figure with a cell for each arm."""
    arms = summary["arms"]
    hidden = _hidden_figures(summary)
    # A row that nothing fills is left out, but a run that was metered says what it lacks.
    always_shown: list[Key] = ["attempts", "cached_tokens"]
    if summary["source"] != "predicted":
        always_shown += ["resolved", "energy_j"]

    rows = [[summary["source"], *(arm["name"] for arm in arms)]]
    for key in FIGURES:
        shown = figure(key, summary["prices"])
        if key not in hidden and (key in always_shown or _is_filled(key, arms)):
            rows.append([heading_of(summary, shown), *(cell(shown, arm) for arm in arms)])
        for label, *cells in _rows_beneath(shown, arms):
            if any(text not in (UNKNOWN, "0") for text in cells):
                rows.append([label, *cells])
    return rows


def _hidden_figures(summary: Summary) -> list[Key]:
    """Return the figures that would add nothing to the other rows of this run's full table."""
    arms = summary["arms"]
    hidden: list[Key] = ["input_cost"]
    if summary["rho"] == 1 and summary["concurrency"] == 1:
        hidden += ["attempts_per_hour", "output_tokens_per_s"]
    if all(arm["achieved_rho"] in (1, None) for arm in arms):
        hidden.append("achieved_rho")
    if any(arm["score"] is not None for arm in arms):
        hidden.append("resolved")
    for on_fixed_turns, expected in EXPECTED.items():
        if all(arm[expected] == arm[on_fixed_turns] for arm in arms):
            hidden.append(expected)
    return hidden


def _is_filled(key: Key, arms: list[Arm]) -> bool:
    """Tell whether any arm has a value of this figure that is worth a row."""
    if key in SHOWN_WHEN_ZERO:
        return any(arm[key] is not None for arm in arms)
    return any(arm[key] for arm in arms)


def _rows_beneath(shown: Figure, arms: list[Arm]) -> Iterator[list[str]]:
    """Yield the rows of detail that stand beneath a figure's own."""
    if shown.key == "attempts":
        for label, status in STATUS_BY_LABEL.items():
            yield [label, *(str(arm["statuses"].get(status, 0)) for arm in arms)]
    if shown.key == "model_s" and any(arm["timed_tasks"] < arm["tasks"] for arm in arms):
        yield ["  tasks timed", *(str(arm["timed_tasks"]) for arm in arms)]
    if shown.key == "cost":
        for part in arms[0]["cost_parts"]:
            amounts = [shown.number(arm["cost_parts"][part]) for arm in arms]
            yield [f"  {part.replace('_', ' ')}", *amounts]
    if shown.key in ("wall_s", "net_energy_j"):
        yield ["  per resolved", *(shown.number(arm["per_resolved"][shown.key]) for arm in arms)]


def beside_rank(summary: Summary) -> list[Figure]:
    """Return the figures that the ranking shows beside the cost, as far as any arm has them.

    The terminal's legend explains the same figures, and so takes them from here.
    """
    arms = summary["arms"]
    return [FIGURES[key] for key in BESIDE_RANK if any(arm[key] is not None for arm in arms)]


def ranking_rows(summary: Summary) -> list[list[str]]:
    """Return the arms from best to worst, with a star if unbeaten on cost and peak prompt."""
    cost = figure(summary["ranked_by"], summary["prices"])
    columns = beside_rank(summary)
    ratios = dict(
        zip(RATIO_HEADINGS, [summary["ranked_by"], *with_rereading(summary)], strict=False)
    )
    rows = [["", "Arm", cost.heading, *ratios, *(column.heading for column in columns)]]
    for number, arm in enumerate(in_order(summary), 1):
        place = str(number) if arm["rank"] else "-"
        if arm["unbeaten"]:
            place += "*"
        times = [_times_the_baseline(summary, arm, key) for key in ratios.values()]
        cells = [cell(column, arm) for column in columns]
        rows.append([place, arm["name"], cell(cost, arm), *times, *cells])
    return rows


def _times_the_baseline(summary: Summary, arm: Arm, key: Compared) -> str:
    """Return an arm's figure over the baseline's, on the tasks that both finished."""
    name = arm["name"]
    if not arm["rank"]:
        return UNKNOWN
    if name == summary["baseline"]:
        return "1.00"
    for contrast in summary["contrasts"]:
        delta, _, baseline = difference(contrast, key)
        if contrast["name"] == name and delta is not None and baseline:
            return f"{1 + delta / baseline:.2f}"
    return UNKNOWN
