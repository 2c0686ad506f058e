"""A chart as plain data. The pages draw it in the browser, and `--export` with matplotlib."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

Values = list[float | None]


@dataclass
class Series:
    name: str
    """Of an arm, which gives it its colour."""
    x: Values
    y: Values
    style: Literal["line", "dots", "joined dots"] = "line"
    bounds: Sequence[list[float] | None] = ()
    """The 95% interval of each y: a band around a line, and a bar through a dot."""
    attempts: list[int] | None = None
    """How many attempts each y is the mean of."""
    label: str = ""
    """What to add to the name, where an arm has two series in one chart."""
    note: str = ""
    """What the legend says after the name."""


@dataclass
class Chart:
    name: str
    title: str
    caption: str
    x_label: str
    y_label: str
    series: list[Series]
    x_ticks: list[int] | None = None
    """Given for a count that doubles, such as that of agents. The axis is then logarithmic."""
    whole_x: bool = False
    log_y: bool = False
    rule: float | None = None
    """The height of a line across the chart: zero, or a target."""
    every_arm: bool = False
    """Whether the arms that the reader did not pick are still drawn, in grey."""
    spans: dict[str, list[Values]] = field(default_factory=dict)
    """By arm, the stretches of x to shade. The series are then not those of arms."""


def known(values: Iterable[float | None]) -> Values:
    """As JSON can hold them: NaN becomes None, and digits that nobody reads are dropped."""
    return [None if v is None or math.isnan(v) else float(f"{v:.8g}") for v in values]


def as_json(chart: Chart) -> dict[str, Any]:
    return vars(chart) | {"series": list(map(vars, chart.series))}


def has_points(chart: Chart) -> bool:
    return any(y is not None for series in chart.series for y in series.y)
