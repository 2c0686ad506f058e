"""The report's figures. Each carries its source, since it will be shown alone."""

import math
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import Any, Literal

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from rig.core.terminal import plain
from rig.record.profile import sizes
from rig.record.reader import Record, read_lines
from rig.record.schema import PowerSample
from rig.report.findings import FIGURES
from rig.stats.document import Summary, Sweep
from rig.stats.pairs import Pairs, paired
from rig.stats.rows import attempt_rows, column, load_of

# Okabe and Ito's, which readers with colour blindness can tell apart. Further arms are grey.
COLOURS = ["#333333", "#d55e00", "#0072b2", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"]
GREY, CACHED, UNCACHED = "#bbbbbb", "#a9c7de", "#d55e00"
MOST_PANELS, MOST_SAMPLES = 48, 1500
STYLE: Any = {
    "text.parse_math": False,  # a dollar in a name stays a dollar
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}


@dataclass(frozen=True)
class Drawing:
    name: str
    title: str
    caption: str
    files: dict[str, bytes]


def draw(
    summary: Summary, record: Record, folders: Sequence[Path], formats: Sequence[str]
) -> list[Drawing]:
    """Those figures for which the run has data."""
    drawings = []
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        for name, title, caption, figure in _Painter(summary, record, folders).all():
            figure.suptitle(f"{title} [{summary['source']}]", x=0.01, ha="left", weight="bold")
            files = {}
            for form in formats:
                figure.savefig(data := BytesIO(), format=form, dpi=160)
                files[form] = data.getvalue()
            drawings.append(Drawing(name, title, caption, files))
    return drawings


def _label(name: str, most: int = 52) -> str:
    text = " ".join(plain(name).split())
    return text if len(text) <= most else f"…{text[1 - most :]}"


def _panels(count: int, height: float = 3.8) -> tuple[Figure, list[Axes]]:
    figure = Figure((9, height), layout="constrained")
    return figure, list(figure.subplots(1, count, squeeze=False)[0])


def _bars(values: Sequence[float], bounds: Sequence[list[float] | None]) -> list[list[float]]:
    pairs = [b or [value, value] for value, b in zip(values, bounds, strict=True)]
    return np.abs(np.array(pairs).reshape(-1, 2).T - values).tolist()  # type: ignore[no-any-return]


Painted = tuple[str, str, str, Figure]


class _Painter:
    def __init__(self, summary: Summary, record: Record, folders: Sequence[Path]) -> None:
        self._summary = summary
        self._record = record
        self._folders = folders
        self._rows: dict[str, list[dict[str, Any]]] = {arm["name"]: [] for arm in summary["arms"]}
        for row in attempt_rows(record):
            if load_of(row) == record.manifest.loads[0]:
                self._rows[row["arm"]].append(row)
        arms = summary["arms"]
        if len(arms) > len(COLOURS):
            arms = sorted(arms, key=lambda arm: (not arm["unbeaten"], arm["rank"] or math.inf))
        names = dict.fromkeys([summary["baseline"], *(arm["name"] for arm in arms)])
        self._colours = dict(zip(names, COLOURS, strict=False))

    def all(self) -> Iterator[Painted]:
        for paint in (self._break_even, self._sweep, self._calls, self._power, self._trade_off):
            yield from paint()

    def _style(self, name: str) -> dict[str, Any]:
        return {"color": self._colours.get(name, GREY), "zorder": 2 + (name in self._colours)}

    def _legend(self, figure: Figure, names: Sequence[str]) -> None:
        keys = {_label(name): self._colours[name] for name in names if name in self._colours}
        if rest := sum(name not in self._colours for name in names):
            keys[f"{rest} other arms"] = GREY
        lines = [Line2D([], [], color=colour, linewidth=3) for colour in keys.values()]
        columns = 2 if max(map(len, keys)) > 24 else 4
        figure.legend(lines, list(keys), loc="outside lower center", ncols=columns)

    def _points(self, axes: Axes, name: str, figure: str) -> None:
        assert self._summary["sweep"]
        every = (each for point in self._summary["sweep"]["points"] for each in point["contrasts"])
        mine = [c for c in every if c["name"] == name and c["achieved_rho"] is not None]
        mine = [c for c in mine if c[f"delta_{figure}"] is not None]
        values = [c[f"delta_{figure}"] for c in mine]
        bars = _bars(values, [c[f"delta_{figure}_ci"] for c in mine])
        axes.errorbar([c["achieved_rho"] for c in mine], values, bars, fmt="o", **self._style(name))

    def _break_even(self) -> Iterator[Painted]:
        summary = self._summary
        contrasts = [c for c in summary["contrasts"] if c["verdict"] != "unknown"]
        if not contrasts:
            return
        figure, (axes,) = _panels(1, 4.2)
        rhos, live = np.linspace(0, 1, 21), summary["source"] == "measured"
        for each in contrasts:
            name = each["name"]
            line = each["delta_prompt_tokens"] - rhos * each["delta_cached_tokens_alone"]
            axes.plot(rhos, line, **self._style(name))
            if name not in self._colours:
                continue
            base, arm = paired(self._rows[summary["baseline"]], self._rows[name], live)
            prompt, cached = (
                column(arm, k) - column(base, k) for k in ("prompt_tokens", "cached_tokens_alone")
            )
            method = Pairs(base, arm, summary["intervals"]).method
            if all(band := [method.mean(prompt - rho * cached) for rho in rhos]):
                axes.fill_between(rhos, *np.array(band).T, alpha=0.15, lw=0, **self._style(name))
            if (rho := each["rho_star"]) and len(contrasts) <= 3:
                place: Any = {"xytext": (6, -13), "textcoords": "offset points"}
                axes.annotate(f"ρ* = {rho:.2f}", (rho, 0), **place, **self._style(name))
            if summary["sweep"] and summary["sweep"]["over"] == "rho":
                self._points(axes, name, "uncached_tokens")
        axes.axhline(0, color="black", linewidth=0.8)
        axes.set(
            xlabel="ρ: the share of these hits that a cache serves", ylabel="ΔU, tokens an attempt"
        )
        axes.yaxis.set_major_formatter(EngFormatter(sep=""))
        self._legend(figure, [each["name"] for each in contrasts])
        caption = (
            f"Uncached tokens against {summary['baseline']}. Below zero, the policy saves prefill. "
            "Bands and bars are 95% intervals, and dots come from runs at that ρ."
        )
        yield "break_even", "ΔU against ρ", caption, figure

    def _sweep(self) -> Iterator[Painted]:
        if not (sweep := self._summary["sweep"]) or not sweep["findings"]:
            return
        yield from self._rho_sweep(sweep) if sweep["over"] == "rho" else self._crowd_sweep(sweep)

    def _rho_sweep(self, sweep: Sweep) -> Iterator[Painted]:
        units = {"model_s": "s", "net_energy_j": "J"}
        shown = [key for key in units if any(f["crossings"][key] for f in sweep["findings"])]
        if not shown:
            return
        figure, panels = _panels(len(shown))
        for axes, key in zip(panels, shown, strict=True):
            for finding in (finding for finding in sweep["findings"] if finding["crossings"][key]):
                ends, name = finding["achieved_range"], finding["name"]
                axes.plot(ends, finding["crossings"][key]["line"], **self._style(name))
                self._points(axes, name, key)
            axes.axhline(0, color="black", linewidth=0.8)
            axes.set(xlabel="achieved ρ", ylabel=f"Δ {FIGURES[key]}, {units[key]} an attempt")
        self._legend(figure, [finding["name"] for finding in sweep["findings"]])
        caption = "Each dot is a run at that ρ, with its 95% interval. The line is fitted to them."
        yield "rho_sweep", "The break-even in time and energy", caption, figure

    def _crowd_sweep(self, sweep: Sweep) -> Iterator[Painted]:
        labels = {"uncached_tokens": "uncached tokens an attempt", "achieved_rho": "achieved ρ"}
        if self._summary["arms"][0]["attempts_per_hour"]:
            labels["attempts_per_hour"] = "attempts an hour"
        over: Literal["blocks", "concurrency"] = (
            "blocks" if sweep["over"] == "blocks" else "concurrency"
        )
        across = "blocks in the cache" if over == "blocks" else "attempts at once"
        figure, panels = _panels(len(labels))
        agents = [point[over] or 0 for point in sweep["points"]]
        for axes, (key, label) in zip(panels, labels.items(), strict=True):
            for i, name in enumerate(self._rows):
                values = np.array([point["arms"][i][key] for point in sweep["points"]], float)
                axes.plot(agents, values, "o-", **self._style(name))
            axes.set(xscale="log", xlabel=across, ylabel=label, ylim=(0, None))
            axes.set_xticks(agents, map(str, agents))
            axes.minorticks_off()
        panels[0].yaxis.set_major_formatter(EngFormatter(sep=""))
        self._legend(figure, list(self._rows))
        caption = "As agents crowd the cache, each arm keeps a different share of its hits."
        yield "concurrency", "Sharing one cache", caption, figure

    def _calls(self) -> Iterator[Painted]:
        arms = [(name, rows) for name, rows in self._rows.items() if rows][:MOST_PANELS]
        if not arms:
            return
        across = min(len(arms), 3 if len(arms) < 10 else 4)
        down = math.ceil(len(arms) / across)
        figure = Figure((9, 0.9 + down * (2.2 if down < 4 else 1.3)), layout="constrained")
        panels, top, last = figure.subplots(down, across, squeeze=False).ravel(), 1.0, 1
        for axes, (name, rows) in zip(panels, arms, strict=False):
            tables = [sizes(self._record.calls.get(row["attempt_id"], ())) for row in rows]
            numbers = np.concatenate([np.arange(len(table)) for table in tables])
            prompt, uncached = (
                np.bincount(numbers, values) / np.bincount(numbers)
                for values in np.concatenate(tables).T[:2]
            )
            edges = np.arange(len(prompt) + 1) + 0.5
            if len(prompt):
                axes.stairs(prompt, edges, fill=True, color=UNCACHED)
                axes.stairs(prompt - uncached, edges, fill=True, color=CACHED)
            short = name if across < 4 else re.sub(r"\w+=", "", name)
            axes.set_title(_label(short, 130 // across), fontsize=8, loc="left")
            top, last = max(top, prompt.max(initial=0)), max(last, len(prompt))
        for i, axes in enumerate(panels):  # not shared axes, which take seconds with many arms
            axes.set(xlim=(0.5, last + 0.5), ylim=(0, top * 1.03), visible=i < len(arms))
            axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
            axes.yaxis.set_major_locator(MaxNLocator(3))
            axes.yaxis.set_major_formatter(EngFormatter(sep=""))
            axes.set_xlabel("call" if i + across >= len(arms) else "")
            axes.set_ylabel("" if i % across else "tokens")
        keys = [Line2D([], [], color=colour, linewidth=8) for colour in (CACHED, UNCACHED)]
        figure.legend(keys, ["cached", "uncached"], loc="outside lower center", ncols=2)
        caption = (
            "Means of the attempts that reached each call. Where orange swells, the prefix broke."
        )
        if len(self._rows) > MOST_PANELS:
            caption += f" These are the first {MOST_PANELS} arms."
        yield "calls", "Prompt tokens, call by call", caption, figure

    def _power(self) -> Iterator[Painted]:
        cards: dict[str, list[tuple[float, float]]] = {}
        for folder in self._folders:
            for sample in read_lines(folder, PowerSample):
                if sample.power_w is not None:
                    cards.setdefault(sample.gpu, []).append((sample.time_s, sample.power_w))
        if not cards:
            return
        figure, (axes,) = _panels(1, 3.2)
        zero = min(min(samples)[0] for samples in cards.values())
        for samples in cards.values():
            table = np.array(sorted(samples))
            parts = np.array_split(table, min(len(table), MOST_SAMPLES))
            times, watts = np.array([part.mean(axis=0) for part in parts]).T
            watts[1:][np.diff(times) > 10 * np.median(np.diff(times)) + 60] = np.nan  # a pause
            axes.plot((times - zero) / 60, watts, color="black", linewidth=0.7, zorder=5)
        for name in self._rows:
            ends = [(a.start_s, a.end_s) for a in self._record.attempts if a.arm == name]
            spans = [((a - zero) / 60, (b - a) / 60) for a, b in ends if a and b]
            place = axes.get_xaxis_transform()
            axes.broken_barh(spans, (0, 1), transform=place, alpha=0.25, lw=0, **self._style(name))
        axes.set(xlabel="minutes", ylabel="watts", ylim=(0, None))
        self._legend(figure, list(self._rows))
        yield (
            "power",
            "GPU power over time",
            "A line for each card, over the arms' attempts.",
            figure,
        )

    def _trade_off(self) -> Iterator[Painted]:
        summary = self._summary
        cost, live = summary["ranked_by"], summary["source"] == "measured"
        gain = "resolved" if live else "facts_kept"
        arms = [arm for arm in summary["arms"] if arm["rank"] and arm[gain] is not None]
        if len(arms) < 2:
            return
        figure, (axes,) = _panels(1, 4.2)
        for arm in arms:
            point = arm[cost], 100 * arm[gain] / (arm["attempts"] if live else 1)
            # Each number lies on its own dot, so that those of neighbours never run together.
            height = {"zorder": 3 + 1 / arm["rank"]}
            style = self._style(arm["name"]) | height
            axes.plot(*point, "o", markersize=13, mec="white", clip_on=False, **style)
            ink = "white" if arm["name"] == summary["baseline"] else "black"
            axes.text(*point, arm["rank"], ha="center", va="center", size=7, color=ink, **height)
        label = "tasks resolved" if live else "later-used facts kept"
        axes.set(xlabel=f"{FIGURES[cost]} an attempt", ylabel=f"{label}, %")
        axes.set(xlim=(0, axes.get_xlim()[1] * 1.03), ylim=(0, 106))
        self._legend(figure, [arm["name"] for arm in arms])
        caption = "Up and to the left is better. The numbers are the arms' ranks."
        yield "trade_off", f"{FIGURES[cost].capitalize()} against {label}", caption, figure
