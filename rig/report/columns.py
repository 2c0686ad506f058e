"""How the page names and prints an arm's figures."""

from dataclasses import dataclass

from rig.stats.document import Figures, Summary
from rig.stats.words import cost_unit

UNKNOWN = "n/a"


@dataclass(frozen=True)
class Column:
    key: str
    label: str
    unit: str = ""
    form: str = ",.0f"

    @property
    def heading(self) -> str:
        return f"{self.label}, {self.unit}" if self.unit else self.label

    def number(self, value: float | None, sign: str = "") -> str:
        if value is None:
            return UNKNOWN
        return f"{value:{sign}{',.0f' if abs(value) >= 1000 else self.form}}"

    def cell(self, arm: Figures) -> str:
        value, bounds = arm.get(self.key), arm.get(f"{self.key}_ci")
        at_least = "≥" * (self.key == "uncached_tokens" and arm["uncached_is_lower_bound"])
        margin = f" ± {self.number(bounds[1] - value)}" if bounds else ""
        return UNKNOWN if value is None else f"{at_least}{self.number(value)}{margin}"


COLUMNS = [
    Column("uncached_tokens", "Uncached tokens"),
    Column("prompt_tokens", "Prompt tokens"),
    Column("cached_tokens", "Cached tokens"),
    Column("peak_prompt_tokens", "Peak prompt", "tokens"),
    Column("coverage", "Coverage", form=".1%"),
    Column("wall_s", "Wall time", "s", ",.2f"),
    Column("model_s", "Model time", "s", ",.2f"),
    Column("energy_j", "Energy", "J", ",.1f"),
    Column("net_energy_j", "Energy above idle", "J", ",.1f"),
    Column("facts_kept", "Later-used facts kept", form=".1%"),
    Column("corrections_kept", "Corrections kept", form=".1%"),
    Column("reasons_kept", "Reasons kept", form=".1%"),
    Column("score", "Recall@5", form=".3f"),
    Column("retriever_recall", "Recall@5 of the retriever alone", form=".3f"),
    Column("resolved", "Resolved", "attempts"),
    Column("attempts", "Attempts"),
    Column("first_token_median_s", "First token, median", "s", ",.3f"),
    Column("first_token_p95_s", "First token, 95th percentile", "s", ",.3f"),
    Column("attempts_per_hour", "Attempts an hour", form=",.1f"),
    Column("achieved_rho", "Achieved ρ", form=".3f"),
    Column("preemptions", "Preemptions", "total"),
]


def rho_text(rho: float) -> str:
    """With enough digits that a break-even inside the range does not read as 0 or 1."""
    return f"{rho:.2f}" if 0.005 <= abs(rho) < 0.995 or rho > 1.005 else f"{rho:.4f}"


def column_of(key: str, summary: Summary) -> Column:
    if key == "cost":
        return Column("cost", "Cost", cost_unit(summary["prices"]), ".4g")
    return next(column for column in COLUMNS if column.key == key)
