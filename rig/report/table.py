"""The study's table, as text cells."""

from collections.abc import Callable
from typing import Any

Arm = dict[str, Any]


def _figure(key: str, form: str, scale: float = 1) -> Callable[[Arm], str]:
    return lambda arm: "n/a" if arm[key] is None else format(arm[key] * scale, form)


def _per_resolved(key: str) -> Callable[[Arm], str]:
    return lambda arm: _figure(key, ",.1f")(arm["per_resolved"])


def _ended(status: str) -> Callable[[Arm], str]:
    return lambda arm: str(arm["statuses"].get(status, 0))


ROWS = {
    "Attempts": _figure("attempts", "d"),
    "Resolved": _figure("resolved", "d"),
    "Hit the call cap": _ended("LimitsExceeded"),
    "Hit the time cap": _ended("TimeExceeded"),
    "Format errors": _figure("format_errors", "d"),
    "Calls": _figure("calls", ".2f"),
    "Prompt tokens P": _figure("prompt_tokens", ",.0f"),
    "Cached tokens C": _figure("cached_tokens", ",.0f"),
    "Uncached tokens U": _figure("uncached_tokens", ",.0f"),
    "Coverage C/P": _figure("coverage", ".1%"),
    "Output tokens": _figure("output_tokens", ",.0f"),
    "Peak prompt": _figure("peak_prompt_tokens", ",.0f"),
    "KV occupancy, fraction x s": _figure("kv_occupancy_s", ",.2f"),
    "Wall time, s": _figure("wall_s", ",.2f"),
    "  model": _figure("model_s", ",.2f"),
    "  tool": _figure("tool_s", ",.2f"),
    "  other": _figure("other_s", ",.2f"),
    "GPU energy, J": _figure("energy_j", ",.1f"),
    "  above idle": _figure("net_energy_j", ",.1f"),
    "Seconds per resolved": _per_resolved("wall_s"),
    "J above idle per resolved": _per_resolved("net_energy_j"),
}
ALWAYS = ("Attempts", "Cached tokens C")
METERED = ("Resolved", "GPU energy, J")


def table_rows(summary: dict[str, Any]) -> list[list[str]]:
    """A header, then a row for each figure with a cell for each arm."""
    arms = summary["arms"]
    header = [summary["source"], *(arm["name"] for arm in arms)]
    rows = [[label, *map(cell, arms)] for label, cell in ROWS.items()]
    # A row that nothing fills is left out, but a run that was metered says what it lacks.
    always = ALWAYS + (METERED if summary["source"] != "predicted" else ())
    return [header, *(row for row in rows if row[0] in always or set(row[1:]) - {"n/a", "0"})]
