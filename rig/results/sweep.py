"""A study that was run at several values of ρ, numbers of agents, or sizes of cache."""

from typing import Any

import numpy as np

from rig.results.arm import describe_arm
from rig.results.breakeven import judge
from rig.results.contrast import achieved_rho, contrast
from rig.results.document import Point, Sweep
from rig.results.figures import Compared
from rig.results.pairs import Pairs, paired
from rig.results.quality import Gate
from rig.results.rows import TIMED, Row
from rig.settings.study import Load

CROSSED: tuple[Compared, ...] = ("uncached_tokens", "wall_s", "model_s", "net_energy_j", "cost")
Arms = dict[str, list[Row]]


def describe_sweep(
    loads: dict[Load, Arms],
    baseline: str,
    others: list[str],
    live: bool,
    intervals: str,
    figure: Compared,
    gate: Gate,
) -> Sweep | None:
    """`others` are compared with the baseline, and `figure` is the one by which they pay or not."""
    if len(loads) < 2:
        return None
    loads = dict(sorted(loads.items()))
    over: Any = next(key for key in Load._fields if len({getattr(x, key) for x in loads}) > 1)
    points: list[Point] = [
        {
            "rho": rho,
            "concurrency": concurrency,
            "blocks": blocks,
            "arms": [describe_arm(name, rows) for name, rows in arms.items()],
            "contrasts": [
                contrast(name, arms[baseline], arms[name], live, intervals, figure, gate)
                for name in others
            ],
        }
        for (rho, concurrency, blocks), arms in loads.items()
    ]
    if over == "rho":
        sides = {n: [paired(a[baseline], a[n], live) for a in loads.values()] for n in others}
        findings = [{"name": name, **_crossings(sides[name], intervals)} for name in others]
    else:
        findings = [_pays_from(points, over, i, figure) for i in range(len(others))]
    return {"over": over, "points": points, "findings": findings}


def _crossings(sides: list[tuple[list[Row], list[Row]]], intervals: str) -> dict[str, Any]:
    """Where a straight line through each figure's points meets zero, on the ρ that was achieved.

    A line is fitted to each pair's differences. Their mean is the line through the mean points,
    and its zero is a ratio of two means, which gets its interval as ρ* does.
    """
    keys = set.intersection(*({(r["task"], r["repeat"]) for r in base} for base, _ in sides))

    def everywhere(rows: list[Row]) -> list[Row]:
        return [row for row in rows if (row["task"], row["repeat"]) in keys]

    sides = [(everywhere(base), everywhere(arm)) for base, arm in sides]
    achieved = [achieved_rho(base + arm) for base, arm in sides]
    known = [rho for rho in achieved if rho is not None]
    found: dict[str, Any] = {"pairs": len(keys), "crossings": dict.fromkeys(CROSSED)}
    if len(known) < len(achieved) or len(set(known)) < 2:
        return found
    low, high = min(known), max(known)
    slowed = {(r["task"], r["repeat"]) for base, _ in sides for r in base if not r["timed"]}
    for figure in CROSSED:
        points = [Pairs(base, arm, intervals) for base, arm in sides]
        if figure in TIMED:
            points = [p.where(lambda r: (r["task"], r["repeat"]) not in slowed) for p in points]
        deltas, method = np.array([point.delta(figure) for point in points]), points[0].method
        if np.isnan(deltas).any() or not deltas.size:
            continue
        slope, at_zero = np.polyfit(known, deltas, 1).round(9)
        at_low, at_high = (float((at_zero + rho * slope).sum()) for rho in (low, high))
        verdict, share = judge(at_low, at_low - at_high)
        found["crossings"][figure] = {
            "verdict": verdict,
            "line": [at_low / len(slope), at_high / len(slope)],
            "rho": None if share is None else low + share * (high - low),
            "rho_ci": None if share is None else method.ratio(at_zero, -slope),
        }
    return found | {"achieved_range": [low, high]}


def _pays_from(points: list[Any], over: str, i: int, figure: str) -> dict[str, Any]:
    """The agents or blocks at which the policy pays, and the least from which it always does."""
    deltas = {p[over]: p["contrasts"][i][f"delta_{figure}"] for p in points}
    tried = [agents for agents, delta in deltas.items() if delta is not None]
    pays = [agents for agents in tried if deltas[agents] < 0]
    last_not = max(set(tried) - set(pays), default=0)
    return {
        "name": points[0]["contrasts"][i]["name"],
        "figure": figure,
        "tried": tried,
        "pays_at": pays,
        "pays_from": min((agents for agents in pays if agents > last_not), default=None),
    }
