"""Gives one account of the ρ at which an arm breaks even, for the doubts after the advice.

ρ is the share of an agent's cache hits that survive. An arm breaks even at one ρ in prefill, at
another in the figure that decides, and at a third once the agent rereads what the arm hid.
"""

from typing import Any, Literal

from rig.report.answer.comparisons import WHERE_IT_GAINS
from rig.report.tables.text import rho_text
from rig.results.document import Contrast, Summary, break_even
from rig.results.figures import Compared

# A doubt with this opening does not bear on the advice, and so is left to the page and --details.
ASIDE = "For comparison only:"
RESOURCES: dict[Compared, Literal["cost", "time", "energy"]] = {
    "cost": "cost",
    "net_energy_j": "energy",
}


def about_break_evens(summary: Summary, contrast: Contrast) -> list[str]:
    """Return the account as doubts, or none if the arm has no break-even."""
    name = contrast["name"]
    on_same_steps = _on_same_steps(summary, contrast)
    if not on_same_steps:
        return []

    crossing = _crossing_with_rereading(summary, name)
    if crossing:
        side = "below" if crossing["verdict"] == "saves_below" else "above"
        return [
            f"With rereading, which the advice goes by, {name} breaks even on {_deciding(summary)} "
            f"at about ρ = {rho_text(crossing['rho'])}. The further {side} that, the more it "
            "saves.",
            f"{ASIDE} if the agent reread nothing, {name} would win {on_same_steps}.",
        ]
    account = f"{name} beats {summary['baseline']} {on_same_steps}."
    if _is_expected_to_reread(summary, name):
        account = f"If the agent rereads nothing, {account}"
    if _deciding(summary) != "prefill":
        account += f" The advice goes by {_deciding(summary)}."
    if not sweeps_rho(summary):  # The answer of such a sweep has said what ρ is.
        account += f" {meaning_of_rho(summary)}"
    return [account]


def sweeps_rho(summary: Summary) -> bool:
    return bool(summary["sweep"] and summary["sweep"]["over"] == "rho")


def _deciding(summary: Summary) -> Literal["prefill", "cost", "time", "energy"]:
    """Return the word for the figure that the advice goes by."""
    if summary["ranked_by"] == "uncached_tokens":
        return "prefill"
    return RESOURCES.get(summary["ranked_by"], "time")


def _on_same_steps(summary: Summary, contrast: Contrast) -> str | None:
    """Return where an arm wins on the deciding figure and on prefill, if either breaks even."""
    rho_star = contrast["rho_star"]
    if contrast["verdict"] not in WHERE_IT_GAINS:
        return None
    on_prefill = f"on prefill {_where_it_wins(contrast['verdict'], rho_star)}"
    resource = _deciding(summary)
    if resource == "prefill":
        return None if rho_star is None else on_prefill
    verdict, rho, _ = break_even(contrast, resource)
    if verdict not in WHERE_IT_GAINS or (rho is None and rho_star is None):
        return None
    return f"on {resource} {_where_it_wins(verdict, rho)}, and {on_prefill}"


def _is_expected_to_reread(summary: Summary, name: str) -> bool:
    """Tell whether extra calls are predicted for an arm. A live agent has already made its own."""
    return any(arm["name"] == name and arm["expected_extra_calls"] for arm in summary["arms"])


def _crossing_with_rereading(summary: Summary, name: str) -> dict[str, Any] | None:
    """Return the crossing that a sweep of ρ has found, if rereading moves it and it has a side."""
    sweep = summary["sweep"]
    if not (sweep and sweeps_rho(summary) and _is_expected_to_reread(summary, name)):
        return None
    (finding,) = (each for each in sweep["findings"] if each["name"] == name)
    crossing = finding["expected_crossing"]
    return crossing if crossing and crossing["rho"] is not None else None


def _where_it_wins(verdict: str, rho: float | None) -> str:
    """Return words such as "only where ρ is under 0.60"."""
    return WHERE_IT_GAINS[verdict] + ("" if rho is None else f" {rho_text(rho)}")


def meaning_of_rho(summary: Summary) -> str:
    """Return what ρ is, and which value the reader has."""
    if summary["own_provider"]:
        return (
            "ρ is the share of today's cache hits that you would still get on a worse cache, such "
            "as an overloaded server's. Today you are at ρ = 1."
        )
    return (
        "ρ is the share of an agent's cache hits that survive other traffic: 1 if it has the "
        "server to itself, and less if other agents push its text out of the cache."
    )
