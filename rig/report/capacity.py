"""The table and the figure of `rig capacity`."""

import json
import math
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from rig.core.files import write_whole
from rig.core.terminal import plain, plain_console
from rig.report.figures import COLOURS, STYLE
from rig.report.terminal import PIPED_WIDTH, print_table

COLUMNS = {
    "First token p95, s": ("first_token_p95_s", ".2f"),
    "median": ("first_token_median_s", ".2f"),
    "Attempts an hour": ("attempts_per_hour", ",.0f"),
    "J an attempt": ("energy_j", ",.0f"),
    "Hit rate": ("hit_rate", ".1%"),
    "Preemptions an attempt": ("preemptions", ".2f"),
    "Attempts that do not fit": ("overflows", ".0%"),
}
LINES = ("-", "--", ":", "-.")


def print_capacity(document: dict[str, Any]) -> None:
    console, capacities = plain_console(), document["capacities"]
    timed = any(each["most_agents"] is not None for each in capacities)
    rows = [["Policy", "Cache", "Most agents" if timed else "Agents", *COLUMNS]]
    for each in capacities:
        for point in each["points"]:
            if timed and point["agents"] != (each["most_agents"] or 1):
                continue
            agents = (
                f"{each['most_agents'] or 0}{'+' * each['at_limit']}"
                if timed
                else str(point["agents"])
            )
            cells = (
                "" if point[key] is None else f"{point[key]:{form}}"
                for key, form in COLUMNS.values()
            )
            rows.append([each["policy"], _cache(each), agents, *cells])
    filled = [i for i, cells in enumerate(zip(*rows, strict=True)) if any(cells[1:])]
    target = f"With 95% of first tokens within {document['first_token_p95_s']:g} s"
    title = f"{target if timed else 'Hits and preemptions'}, for {document['model']} [predicted]:"
    if not console.is_terminal:
        console.width = PIPED_WIDTH
    console.print(plain(title), soft_wrap=True)
    print_table(console, [[row[i] for i in filled] for row in rows], words="Policy")
    lines = [document["server"]["sentence"]] if "server" in document else []
    if any(each["at_limit"] for each in capacities):
        lines.append("+ The target was still met at --max-agents.")
    if any(each["most_agents"] == 0 for each in capacities):
        lines.append(
            "0 means that even one agent misses the target. That row's figures are for one."
        )
    lines += [f"Warning: {text}" for text in document["warnings"]]
    lines += [f"Note: {text}" for text in document["notes"]]
    console.print(plain("\n".join(lines)), soft_wrap=True)


def write_capacity(folder: Path, document: dict[str, Any]) -> None:
    write_whole(folder / "capacity.json", json.dumps(document, indent=2))
    capacities = document["capacities"]
    timed = any(each["most_agents"] is not None for each in capacities)
    policies = list(dict.fromkeys(each["policy"] for each in capacities))
    caches = list(dict.fromkeys(map(_cache, capacities)))
    with matplotlib.rc_context(STYLE):
        figure = Figure((9, 4.2), layout="constrained")
        axes = figure.subplots()
        for each in capacities:
            agents = [point["agents"] for point in each["points"]]
            values = [
                (p["first_token_p95_s"] or math.nan) if timed else 100 * (p["hit_rate"] or 0)
                for p in each["points"]
            ]
            axes.plot(
                agents,
                values,
                marker=".",
                color=COLOURS[policies.index(each["policy"]) % len(COLOURS)],
                linestyle=LINES[caches.index(_cache(each)) % len(LINES)],
                label=plain(f"{each['policy']}, {_cache(each)}"),
            )
        axes.set(xscale="log", xlabel="agents at once", ylabel="hit rate, %")
        if timed:
            axes.set(yscale="log", ylabel="time to first token, 95th percentile, s")
            axes.axhline(document["first_token_p95_s"], color="grey", lw=0.8, label="the target")
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axes.yaxis.set_major_formatter("{x:g}")
        most = max(point["agents"] for each in capacities for point in each["points"])
        ticks = [2**power for power in range(most.bit_length())]
        axes.set_xticks(ticks, map(str, ticks))
        axes.minorticks_off()
        figure.legend(loc="outside right upper", fontsize=8)
        figure.suptitle("Agents on one server [predicted]", x=0.01, ha="left", weight="bold")
        figure.savefig(folder / "capacity.png", dpi=160)


def _cache(each: dict[str, Any]) -> str:
    size = f"{each['blocks']:,} blocks" if each["blocks"] else "unlimited"
    size = f"{each['cache_gib']:.3g} GiB" if each["cache_gib"] else size
    return size + (f" + {each['offload_gib']:.3g} offloaded" if each["offload_gib"] else "")
