"""One arm against the baseline, on the attempts that both have."""

from typing import Any

from rig.core.arrays import Floats
from rig.stats.breakeven import judge, token_contrast
from rig.stats.intervals import METHODS, Method
from rig.stats.quality import quality
from rig.stats.rows import TOKENS, Row, column, mean, total

COMPARED = [*TOKENS, "wall_s", "model_s", "energy_j", "net_energy_j", "cost"]
BREAK_EVENS = {"cost": "cost", "time": "model_s", "energy": "net_energy_j"}
MIN_REPOSITORIES = 8


def contrast(
    name: str, base: list[Row], arm: list[Row], live: bool, intervals: str = "jackknife"
) -> dict[str, Any]:
    base, arm = paired(base, arm, live)
    method = method_for(base, intervals)
    # In a crowd, the attempts of a block share one reading of the meters.
    crowded = any(row["concurrency"] > 1 for row in base)
    by_block = METHODS[intervals]([row["block"] for row in base]) if crowded else method

    def delta(figure: str) -> Floats:
        return column(arm, figure) - column(base, figure)

    result: dict[str, Any] = {"name": name, "pairs": len(base)}
    for figure in COMPARED:
        result[f"delta_{figure}"] = mean(delta(figure))
        result[f"delta_{figure}_ci"] = (by_block if "energy" in figure else method).mean(
            delta(figure)
        )
    # The verdict turns on exact signs, which sums of whole numbers have and their means may not.
    tokens = token_contrast(_token_sums(base), _token_sums(arm))
    result |= {key: value for key, value in tokens.items() if key not in result}
    if result["rho_star"] is not None:
        result["rho_star_ci"] = method.ratio(delta("prompt_tokens"), delta("cached_tokens"))
    for label, figure in BREAK_EVENS.items():
        saving = delta(f"cache_saving_{figure}")
        result |= _break_even(label, delta(figure) + saving, saving, method)
    result |= quality(column(base, "resolved"), column(arm, "resolved"), method, live)
    return result | {
        "clusters": method.clusters,
        "clustered_by": "repository" if _unit(base) == "repo" else "task",
        "achieved_rho": achieved_rho(base + arm),
    }


def achieved_rho(rows: list[Row]) -> float | None:
    hits, alone = (total(column(rows, figure)) for figure in ("cached_tokens", "hits_when_alone"))
    return hits / alone if alone and hits is not None else None


def method_for(rows: list[Row], intervals: str) -> Method:
    unit = _unit(rows)
    return METHODS[intervals]([row[unit] for row in rows])


def _unit(rows: list[Row]) -> str:
    """Repeats of a task are never independent; tasks of a repository may not be."""
    return "repo" if len({row["repo"] for row in rows}) >= MIN_REPOSITORIES else "task"


def paired(base: list[Row], arm: list[Row], live: bool) -> tuple[list[Row], list[Row]]:
    """With fixed turns, an attempt that overflowed lacks calls that the other made: no pair."""
    left, right = (
        {(r["task"], r["repeat"]): r for r in side if live or r["status"] != "ContextOverflow"}
        for side in (base, arm)
    )
    keys = sorted(left.keys() & right.keys())
    return [left[key] for key in keys], [right[key] for key in keys]


def _break_even(figure: str, no_cache: Floats, saving: Floats, method: Method) -> dict[str, Any]:
    """For a difference that is `no_cache` - ρ·`saving`."""
    verdict, rho_star = judge(total(no_cache), total(saving))
    return {
        f"{figure}_verdict": verdict,
        f"{figure}_rho_star": rho_star,
        f"{figure}_rho_star_ci": None if rho_star is None else method.ratio(no_cache, saving),
    }


def _token_sums(side: list[Row]) -> tuple[float | None, float | None]:
    return total(column(side, "prompt_tokens")), total(column(side, "cached_tokens"))
