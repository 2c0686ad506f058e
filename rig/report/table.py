"""The study's table, as text cells."""

from collections.abc import Callable

from rig.record.prices import PARTS
from rig.stats.document import Figures, Summary, Sweep
from rig.stats.summary import ranked_as_recommended
from rig.stats.words import unit_of


def _figure(key: str, form: str, scale: float = 1) -> Callable[[Figures], str]:
    def cell(arm: Figures) -> str:
        if arm[key] is None:
            return "n/a"
        at_least = "≥" * (key == "uncached_tokens" and arm["uncached_is_lower_bound"])
        bounds = arm.get(f"{key}_ci")
        margin = f" ± {bounds[1] - arm[key]:{form}}" if bounds else ""
        return f"{at_least}{arm[key] * scale:{form}}{margin}"

    return cell


def _per_resolved(key: str) -> Callable[[Figures], str]:
    return lambda arm: _figure(key, ",.1f")(arm["per_resolved"])


def _nonzero(key: str, form: str) -> Callable[[Figures], str]:
    return lambda arm: "0" if arm[key] == 0 else _figure(key, form)(arm)


def _cost_part(part: str) -> Callable[[Figures], str]:
    return lambda arm: money(arm["cost_parts"][part])


def money(amount: float | None) -> str:
    """Relative tables give thousands, and dollars fractions of one."""
    if amount is None:
        return "n/a"
    return f"{amount:,.0f}" if abs(amount) >= 1000 else f"{amount:.4g}"


def _ended(status: str) -> Callable[[Figures], str]:
    return lambda arm: str(arm["statuses"].get(status, 0))


ROWS = {
    "Attempts": _figure("attempts", "d"),
    "Resolved": _figure("resolved", "d"),
    "Recall@5": _figure("score", ".3f"),
    "  of the retriever alone": _figure("retriever_recall", ".3f"),
    "Hit the call cap": _ended("LimitsExceeded"),
    "Hit the time cap": _ended("TimeExceeded"),
    "Format errors": _figure("format_errors", "d"),
    "Calls": _figure("calls", ".2f"),
    "  the policy's own": _nonzero("policy_calls", ".2f"),
    "Prompt tokens P": _figure("prompt_tokens", ",.0f"),
    "Cached tokens C": _figure("cached_tokens", ",.0f"),
    "Uncached tokens U": _figure("uncached_tokens", ",.0f"),
    "Coverage C/P": _figure("coverage", ".1%"),
    "Output tokens": _figure("output_tokens", ",.0f"),
    "Peak prompt": _figure("peak_prompt_tokens", ",.0f"),
    "KV occupancy, fraction x s": _figure("kv_occupancy_s", ",.2f"),
    "Write amplification": _figure("write_amplification", ".2f"),
    "Later-used facts kept": _figure("facts_kept", ".1%"),
    "Corrections kept": _figure("corrections_kept", ".1%"),
    "Reasons for edits kept": _figure("reasons_kept", ".1%"),
    "Repeated commands": _figure("repeated_commands", ".2f"),
    "Re-fetches": _figure("refetches", ".2f"),
    "Cost": lambda arm: money(arm["cost"]),
    **{f"  {part.replace('_', ' ')}": _cost_part(part) for part in PARTS},
    "Wall time, s": _figure("wall_s", ",.2f"),
    "  model": _figure("model_s", ",.2f"),
    "  tool": _figure("tool_s", ",.2f"),
    "  other": _figure("other_s", ",.2f"),
    "GPU energy, J": _figure("energy_j", ",.1f"),
    "  above idle": _figure("net_energy_j", ",.1f"),
    "Achieved ρ": _figure("achieved_rho", ".3f"),
    "Time to first token, s": _figure("first_token_s", ",.3f"),
    "  median": _figure("first_token_median_s", ",.3f"),
    "  95th percentile": _figure("first_token_p95_s", ",.3f"),
    "Attempts an hour": _figure("attempts_per_hour", ",.1f"),
    "Output tokens a second": _figure("output_tokens_per_s", ",.1f"),
    "Preemptions": _figure("preemptions", "d"),
    "Tokens computed again": _nonzero("recomputed_tokens", ",.0f"),
    "Hits from the offload tier": _nonzero("offloaded_tokens", ",.0f"),
    "Seconds per resolved": _per_resolved("wall_s"),
    "J above idle per resolved": _per_resolved("net_energy_j"),
}
RANKED_BY = {
    "cost": "Cost",
    "net_energy_j": "Energy above idle",
    "wall_s": "Wall time",
    "uncached_tokens": "Uncached",
}
RANKING = {
    "peak_prompt_tokens": ("Peak prompt", ",.0f"),
    "facts_kept": ("Facts kept", ".1%"),
    "corrections_kept": ("Corrections kept", ".0%"),
    "reasons_kept": ("Reasons kept", ".0%"),
    "resolved": ("Resolved", "d"),
    "score": ("Recall@5", ".3f"),
}
ALWAYS = ("Attempts", "Cached tokens C")
METERED = ("Resolved", "GPU energy, J")
UNDER_LOAD: tuple[str, ...] = ("Achieved ρ", "Attempts an hour", "Output tokens a second")
SWEPT = {"rho": "ρ set", "concurrency": "At once", "blocks": "Blocks"}
IN_A_SWEEP = {
    "Achieved ρ": "Achieved ρ",
    "Uncached tokens U": "U",
    "Cost": "Cost",
    "Wall time, s": "Wall, s",
    "  95th percentile": "First token p95, s",
    "Attempts an hour": "An hour",
    "Preemptions": "Preempted",
    "  above idle": "J above idle",
}


def tables(summary: Summary) -> dict[str, list[list[str]]]:
    """The tables that this run calls for, by name."""
    found = {"table": table_rows(summary)}
    if summary["contrasts"]:
        found["ranking"] = ranking_rows(ranked_as_recommended(summary))
    if summary["sweep"]:
        found["sweep"] = sweep_rows(summary["sweep"])
    return found


def sweep_rows(sweep: Sweep) -> list[list[str]]:
    rows = [[SWEPT[sweep["over"]], "Arm", *IN_A_SWEEP.values()]]
    for point in sweep["points"]:
        for arm in point["arms"]:
            cells = (ROWS[label](arm) for label in IN_A_SWEEP)
            rows.append([f"{point[sweep['over']]:g}", arm["name"], *cells])
    filled = [i for i, cells in enumerate(zip(*rows, strict=True)) if set(cells[1:]) - {"n/a", "0"}]
    return [[row[i] for i in filled] for row in rows]


def table_rows(summary: Summary) -> list[list[str]]:
    """A header, then a row for each figure with a cell for each arm."""
    arms = summary["arms"]
    header = [summary["source"], *(arm["name"] for arm in arms)]
    hidden = UNDER_LOAD[1:] if (summary["rho"], summary["concurrency"]) == (1, 1) else ()
    hidden += UNDER_LOAD[:1] * all(arm["achieved_rho"] in (1, None) for arm in arms)
    rows = [[label, *map(cell, arms)] for label, cell in ROWS.items() if label not in hidden]
    if any(arm["score"] is not None for arm in arms):
        rows = [row for row in rows if row[0] != "Resolved"]
    # A row that nothing fills is left out, but a run that was metered says what it lacks.
    always = ALWAYS + (METERED if summary["source"] != "predicted" else ())
    return [header, *(row for row in rows if row[0] in always or set(row[1:]) - {"n/a", "0"})]


def ranking_rows(summary: Summary) -> list[list[str]]:
    """The arms from cheapest to dearest. A star marks those unbeaten on cost and peak prompt."""
    figure, arms = summary["ranked_by"], summary["arms"]
    base = next(arm[figure] for arm in arms if arm["name"] == summary["baseline"])
    beside = {key: label for key, label in RANKING.items() if key != figure}
    beside = {k: label for k, label in beside.items() if any(arm[k] is not None for arm in arms)}
    heading = f"{RANKED_BY[figure]}, {unit_of(figure, summary['prices'])}"
    rows = [["", "Arm", heading, "x baseline", *(label for label, _ in beside.values())]]
    for arm in sorted(arms, key=lambda arm: arm["rank"] or float("inf")):
        place = f"{arm['rank'] or '-'}{'*' if arm['unbeaten'] else ''}"
        ratio = f"{arm[figure] / base:.2f}" if base and arm["rank"] else "n/a"
        cells = (_figure(key, form)(arm) for key, (_, form) in beside.items())
        rows.append([place, arm["name"], money(arm[figure]), ratio, *cells])
    return rows
