"""Numbers with their units."""

from typing import Any

FIGURE_NAMES = {
    "cost": "the bill",
    "net_energy_j": "GPU energy above idle",
    "wall_s": "wall time",
    "uncached_tokens": "prefill",
}


def counted(count: float, noun: str) -> str:
    return f"{count:,.0f} {noun}{'s' * (count != 1)}"


def cost_unit(prices: dict[str, Any] | None) -> str:
    """In a relative table, such as the bundled ones, an uncached input token costs 1."""
    if prices and prices["uncached"] == prices["per_tokens"] == 1:
        return "input-token equivalents"
    return (prices or {}).get("currency") or "units of the price table"


def unit_of(figure: str, prices: dict[str, Any] | None) -> str:
    units = {"cost": cost_unit(prices), "j": "J", "s": "s", "tokens": "tokens"}
    return units[figure.rpartition("_")[2]]


def amount(value: float, figure: str, prices: dict[str, Any] | None) -> str:
    return f"{value:{',.0f' if abs(value) >= 1000 else '.3g'}} {unit_of(figure, prices)}"
