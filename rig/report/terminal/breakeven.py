"""Words the answer of `rig breakeven`.

ρ is the share of the hits that a cache still serves, and at ρ* a policy and its baseline prefill
equally many tokens.
"""

from typing import Any, cast

from rig.core.terminal import wrapped
from rig.report.answer.comparisons import sentence
from rig.report.tables.text import rho_text
from rig.report.terminal.layout import aligned
from rig.results.document import Contrast

Totals = tuple[float, float]
"""Prompt tokens, and those of them that were cached."""


def breakeven_text(contrast: dict[str, Any], baseline: Totals, policy: Totals) -> str:
    """Return the verdict on the policy, and the break-even if there is one.

    The command is given bare counts and no arm, so the sentence gets a stand-in for the name.
    """
    lines = wrapped(sentence(cast(Contrast, contrast | {"name": "The policy"})))
    if contrast["verdict"] == "saves_below":
        lost_percent = 100 * (1 - float(rho_text(contrast["rho_star"])))
        lines += wrapped(
            f"So on the cache that gave these counts, the baseline prefills less. The policy wins "
            f"only on one that loses over {lost_percent:g}% of these hits, as a crowded server may."
        )
    rows = [["Tokens", "Sent", "Cached", "Prefilled"]]
    for name, (prompt, cached) in {"Baseline": baseline, "Policy": policy}.items():
        rows.append([name, f"{prompt:,.0f}", f"{cached:,.0f}", f"{prompt - cached:,.0f}"])
    lines += ["", *aligned(rows), ""]
    if contrast["rho_star"] is not None:
        lines += wrapped(
            f"The break-even, ρ* = {contrast['rho_star']:.4f}, is the change in tokens sent "
            f"({contrast['delta_prompt_tokens']:+,.0f}) divided by the change in tokens cached "
            f"({contrast['delta_cached_tokens']:+,.0f})."
        )
    lines.append("This is about prefill alone. For your bill, run rig predict.")
    return "\n".join(lines)
