"""Prints and writes the table, the page and the figure of `rig capacity`.

The document has a *capacity* for each policy on each cache. Its `points` are simulations with
different numbers of agents at once. Its `most_agents` is the largest number that meets the target
for the time to the first token, and is None where no times are known.

A *replica* is a copy of the server with agents of its own. A capacity is `at_limit` if the search
ended at `--max-agents` with the target still met, so that the true number may be higher.
"""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from rig.core.files import write_whole
from rig.core.grammar import counted
from rig.core.terminal import plain, plain_console, wrapped
from rig.record.sharing.redacted_record import redactor_for
from rig.report.charts.data import Chart, Series, as_json, has_points, known
from rig.report.charts.images import COLOURS, STYLE
from rig.report.glossary import describe_policy
from rig.report.notes.wording import part_of_answer
from rig.report.page.templates import render
from rig.report.terminal.details import PIPED_WIDTH, print_table
from rig.report.terminal.layout import aligned, legend
from rig.results.figures import FIGURES, Key

Json = dict[str, Any]


class _Column(NamedTuple):
    """A column of the table, which shows one key of each point."""

    heading: str
    key: str
    number_format: str


class _ChartKind(NamedTuple):
    """A chart of the page, which shows one key of each point, multiplied by `scale`."""

    key: str
    title: str
    y_label: str
    scale: int = 1


TIMES: list[Key] = ["first_token_p95_s", "first_token_median_s", "attempts_per_hour", "energy_j"]
COLUMNS = [
    *(_Column(FIGURES[key].heading, key, f",{FIGURES[key].form}") for key in TIMES),
    _Column("Hit rate", "hit_rate", ".1%"),
    _Column("Preemptions an attempt", "preemptions", ".2f"),
    _Column("Attempts that do not fit", "overflows", ".0%"),
]
SHORT_HEADINGS = {
    "Policy": "Policy",
    "Cache": "Cache",
    "Most agents": "Most agents",
    "Agents": "Agents",
    FIGURES["first_token_p95_s"].heading: "Wait, s",
    FIGURES["attempts_per_hour"].heading: "Conversations/hour",
    "Hit rate": "Hit rate",
}
MEANINGS = {
    "Most agents": "The most that meet the target. The other columns are with that many at work.",
    "Wait, s": "95% of calls get their first token within this many seconds.",
    "Conversations/hour": "How many like those in your logs the agents finish together.",
    "Hit rate": "The share of prompt tokens that were cached.",
}
CHARTS = [
    _ChartKind("first_token_p95_s", "The long waits", "first token, 95th percentile, s"),
    _ChartKind("first_token_median_s", "The usual wait", "first token, median, s"),
    _ChartKind("attempts_per_hour", "Throughput", "attempts an hour"),
    _ChartKind("hit_rate", "Hit rate", "cached share of the prompt tokens, %", scale=100),
]
LINE_STYLES = ("-", "--", ":", "-.")
MOST_POLICIES_IN_TITLE = 4
FIGURE_INCHES = (9, 4.2)


def print_capacity(document: Json, details: bool) -> None:
    """Print the answer, a table and the warnings on one screen, or with `details` everything."""
    console = plain_console()
    if details and not console.is_terminal:
        console.width = PIPED_WIDTH
    rows = _rows(document)
    before = [*_answers(document), f"{_heading(document)}. The figures are {document['source']}."]
    after = _remarks(document)
    after += [f"Warning: {text}" for text in document["warnings"]]
    if details:
        console.print(plain("\n".join(before)), soft_wrap=True)
        print_table(console, rows, words="Policy")
        after += [f"Note: {text}" for text in document["notes"]]
        console.print(plain("\n".join(after)), soft_wrap=True)
        return
    table = _main_columns(rows)
    meanings = {heading: MEANINGS[heading] for heading in table[0] if heading in MEANINGS}
    lines = [line for text in before for line in wrapped(text)]
    lines += ["", *aligned(table), *legend(meanings), ""]
    for text in [*after, *part_of_answer(document["caveats"])]:
        lines += wrapped(text, "- ")
    lines.append("For every figure and the notes, add --details.")
    print(plain("\n".join(lines)))


def _main_columns(rows: list[list[str]]) -> list[list[str]]:
    """Return the table for one screen: its main columns, under short headings."""
    kept = [index for index, heading in enumerate(rows[0]) if heading in SHORT_HEADINGS]
    if len({row[1] for row in rows[1:]}) == 1 and "Most agents" in rows[0]:
        kept.remove(1)  # The answer above the table names the one cache.
    heading, *body = ([row[index] for index in kept] for row in rows)
    return [[SHORT_HEADINGS[text] for text in heading], *body]


def write_capacity(folder: Path, document: Json) -> None:
    """Write the document, its page and its figure, redacted so that they can be shared."""
    document = redactor_for(document["model"]).labels(document)
    write_whole(folder / "capacity.json", json.dumps(document, indent=2))
    write_whole(folder / "capacity.html", _page(document))
    _draw(folder / "capacity.png", document)


def _is_timed(document: Json) -> bool:
    """Tell whether times are known. Without them there is no capacity, only hits and the like."""
    return any(capacity["most_agents"] is not None for capacity in document["capacities"])


def _heading(document: Json) -> str:
    """Return the table's heading, which names the target if there are times to hold to it."""
    subject = "Hits and preemptions"
    if _is_timed(document):
        limit_s = document["first_token_p95_s"]
        subject = f"The target is that 95% of calls get a first token within {limit_s:g} s"
    return f"{subject}, for {document['model']}"


def _rows(document: Json) -> list[list[str]]:
    """Return the table: a row for each capacity if times are known, or else for each point."""
    is_timed = _is_timed(document)
    agents_heading = "Most agents" if is_timed else "Agents"
    rows = [["Policy", "Cache", agents_heading, *(column.heading for column in COLUMNS)]]
    for capacity in document["capacities"]:
        # If no number of agents meets the target, the row is for one agent on each replica.
        shown_agents = capacity["most_agents"] or capacity["replicas"]
        for point in capacity["points"]:
            if not is_timed:
                agents = str(point["agents"])
            elif point["agents"] == shown_agents:
                agents = str(capacity["most_agents"] or 0)
                if capacity["at_limit"]:
                    agents += "+"
            else:
                continue
            cells = [_cell(point, column) for column in COLUMNS]
            rows.append([capacity["policy"], _describe_cache(capacity), agents, *cells])
    return _without_empty_columns(rows)


def _cell(point: Json, column: _Column) -> str:
    """Return a point's value in a column, or nothing if it is unknown."""
    value = point[column.key]
    return "" if value is None else format(value, column.number_format)


def _without_empty_columns(rows: list[list[str]]) -> list[list[str]]:
    """Return a table without the columns that have nothing beneath their heading."""
    header, *body = rows
    filled = [index for index in range(len(header)) if any(row[index] for row in body)]
    return [[row[index] for index in filled] for row in rows]


def _remarks(document: Json) -> list[str]:
    """Return the lines beneath the table: on the server, and on what "+" and 0 mean."""
    capacities = document["capacities"]
    lines = [document["server"]["sentence"]] if "server" in document else []
    lines += _about_one_more(capacities[0])
    if any(capacity["at_limit"] for capacity in capacities):
        lines.append("+ The target was still met at --max-agents.")
    if any(capacity["most_agents"] == 0 for capacity in capacities):
        lines.append(
            "0 means that even one agent misses the target. That row's figures are for one."
        )
    return lines


def _about_one_more(capacity: Json) -> Iterator[str]:
    """Yield what happens just past a capacity, where the wait may leap as the cache overflows."""
    most = capacity["most_agents"]
    beyond = [point for point in capacity["points"] if most and point["agents"] > most]
    point = min(beyond, key=lambda point: point["agents"], default=None)
    if point and point["first_token_p95_s"] is not None and point["hit_rate"] is not None:
        yield (
            f"With {point['agents']} agents, {capacity['policy']} misses the target: the wait is "
            f"{point['first_token_p95_s']:.1f} s, and the hit rate {point['hit_rate']:.1%}."
        )


def _page(document: Json) -> str:
    """Return the HTML of the page."""
    capacities = document["capacities"]
    policies = _distinct(capacity["policy"] for capacity in capacities)
    named_policies = ", ".join(policies[:MOST_POLICIES_IN_TITLE])
    if len(policies) > MOST_POLICIES_IN_TITLE:
        named_policies += f" and {len(policies) - MOST_POLICIES_IN_TITLE} more"

    # The charts start with the first capacity and the largest ones, as far as the colours last.
    names = [_name(capacity) for capacity in capacities]
    largest_first = sorted(capacities, key=lambda capacity: -(capacity["most_agents"] or 0))
    first_shown = _distinct([names[0], *map(_name, largest_first)])[: len(COLOURS)]

    header, *body = _rows(document)
    rows = [["Policy and cache", *header[2:]]]
    for policy, cache, *cells in body:
        rows.append([f"{policy}, {cache}", *cells])
    return render(
        "capacity.html",
        title=f"How many agents one server holds under {named_policies}",
        document=document,
        answers=list(_answers(document)),
        policies=_known_descriptions(policies),
        heading=_heading(document),
        rows=rows,
        remarks=[*_remarks(document), *part_of_answer(document["caveats"])],
        charts=[as_json(chart) for chart in _charts(document) if has_points(chart)],
        names=names,
        first_shown=first_shown,
    )


def _distinct(texts: Iterable[str]) -> list[str]:
    """Return each text once, in the order in which they first come."""
    return list(dict.fromkeys(texts))


def _known_descriptions(names: list[str]) -> dict[str, str]:
    """Return what each policy does, as far as its name tells.

    The document has only the arms' names, and a study may give an arm a name of its own.
    """
    text_for_unknown = describe_policy("?")
    descriptions = {name: describe_policy(name) for name in names}
    return {name: text for name, text in descriptions.items() if text != text_for_unknown}


def _answers(document: Json) -> Iterator[str]:
    """Yield for each cache the policy that serves the most agents, against the first policy."""
    if not _is_timed(document):
        return
    by_cache = defaultdict(list)
    for capacity in document["capacities"]:
        by_cache[_describe_cache(capacity)].append(capacity)
    for cache, capacities in by_cache.items():
        first = capacities[0]
        best = max(capacities, key=lambda capacity: capacity["most_agents"])
        where = f"With a cache of {cache}," if first["blocks"] else "With an unlimited cache,"
        if not best["most_agents"]:
            yield f"{where} even one agent misses the target."
        elif best is not first:
            yield f"{where} {_serves(best)} at once, and {_serves(first)}.{_less_work(best, first)}"
        elif len(capacities) > 1 and not first["at_limit"]:
            yield f"{where} {_serves(first)}, and no other policy serves more."
        else:
            yield f"{where} {_serves(first)}."


def _less_work(best: Json, first: Json) -> str:
    """Return a space and a sentence if the policy that serves more agents gets less done."""
    if not first["most_agents"]:
        return ""
    best_rate = _attempts_per_hour(best)
    first_rate = _attempts_per_hour(first)
    if best_rate >= first_rate:
        return ""
    return (
        f" But those {best['most_agents']} are slower, and finish {1 - best_rate / first_rate:.0%} "
        f"fewer conversations an hour. To get the most done, keep {first['policy']} with "
        f"{counted(first['most_agents'], 'agents')}, and queue the rest. "
        f"Use {best['policy']} only if more must run at once."
    )


def _attempts_per_hour(capacity: Json) -> float:
    """Return the throughput with the most agents that meet the target."""
    by_agents = {point["agents"]: point for point in capacity["points"]}
    return float(by_agents[capacity["most_agents"]]["attempts_per_hour"])


def _serves(capacity: Json) -> str:
    """Return a clause such as "lean serves at least 64 agents"."""
    most = capacity["most_agents"]
    agents = "1 agent" if most == 1 else f"{most} agents"
    if capacity["at_limit"]:
        agents = f"at least {agents}"
    elif most > 1:
        agents = f"about {agents}"
    if not most and any(point["overflows"] for point in capacity["points"]):
        agents = "none, since some conversations outgrow the model's context or the cache"
    return f"{capacity['policy']} serves {agents}"


def _charts(document: Json) -> Iterator[Chart]:
    """Yield the page's charts, each of one figure against the number of agents."""
    for kind in CHARTS:
        series = [_series(capacity, kind) for capacity in document["capacities"]]
        caption = "Each dot is a simulation with that many agents."
        ticks = _ticks(document)
        chart = Chart(kind.key, kind.title, caption, "agents at once", kind.y_label, series, ticks)
        if kind.key == "first_token_p95_s":
            target_s = document["first_token_p95_s"]
            chart.log_y = True
            chart.rule = target_s
            chart.caption += f" The line across is the target, {target_s:g} s."
        yield chart


def _series(capacity: Json, kind: _ChartKind) -> Series:
    """Return one capacity's line in a chart."""
    agents = [point["agents"] for point in capacity["points"]]
    values = [point[kind.key] for point in capacity["points"]]
    scaled = [None if value is None else value * kind.scale for value in values]
    return Series(_name(capacity), known(agents), known(scaled), "joined dots")


def _ticks(document: Json) -> list[int]:
    """Return the powers of two up to the largest number of agents that was simulated.

    They are the ticks of the axis of agents, which is logarithmic.
    """
    points = [point for capacity in document["capacities"] for point in capacity["points"]]
    most_agents: int = max(point["agents"] for point in points)
    return [2**power for power in range(most_agents.bit_length())]


def _draw(file: Path, document: Json) -> None:
    """Draw the long waits, or without times the hit rate, against the number of agents.

    Each policy has a colour, and each cache a style of line.
    """
    capacities = document["capacities"]
    is_timed = _is_timed(document)
    policies = _distinct(capacity["policy"] for capacity in capacities)
    caches = _distinct(map(_describe_cache, capacities))
    with matplotlib.rc_context(STYLE):
        figure = Figure(FIGURE_INCHES, layout="constrained")
        axes = figure.subplots()
        for capacity in capacities:
            points = capacity["points"]
            if is_timed:
                values = [point["first_token_p95_s"] or math.nan for point in points]
            else:
                values = [100 * (point["hit_rate"] or 0) for point in points]
            axes.plot(
                [point["agents"] for point in points],
                values,
                marker=".",
                color=COLOURS[policies.index(capacity["policy"]) % len(COLOURS)],
                linestyle=LINE_STYLES[caches.index(_describe_cache(capacity)) % len(LINE_STYLES)],
                label=plain(_name(capacity)),
            )
        axes.set(xscale="log", xlabel="agents at once", ylabel="hit rate, %")
        if is_timed:
            axes.set(yscale="log", ylabel="time to first token, 95th percentile, s")
            axes.axhline(document["first_token_p95_s"], color="grey", lw=0.8, label="the target")
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axes.yaxis.set_major_formatter("{x:g}")
        ticks = _ticks(document)
        axes.set_xticks(ticks, map(str, ticks))
        axes.minorticks_off()
        figure.legend(loc="outside right upper", fontsize=8)
        figure.suptitle(f"Agents at once [{document['source']}]", x=0.01, ha="left", weight="bold")
        figure.savefig(file, dpi=160)


def _name(capacity: Json) -> str:
    """Return the policy and the cache, which together name a capacity's line."""
    return f"{capacity['policy']}, {_describe_cache(capacity)}"


def _describe_cache(capacity: Json) -> str:
    """Return a cache's size, with its type, the cards and the replicas if they were asked for."""
    if capacity["cache_gib"]:
        text = f"{capacity['cache_gib']:.3g} GiB"
    elif capacity["blocks"]:
        text = f"{capacity['blocks']:,} blocks"
    else:
        text = "unlimited"
    if capacity["cache_dtype"]:
        text += f" of {capacity['cache_dtype']}"
    if capacity["offload_gib"]:
        text += f" + {capacity['offload_gib']:.3g} offloaded"
    if capacity["card"]:
        count = f"{capacity['cards']} x " if capacity["cards"] > 1 else ""
        text += f" on {count}{capacity['card']}"
    if capacity["replicas"] > 1:
        text += f", {capacity['replicas']} replicas"
    return text
