"""One arm against the baseline, on the attempts that both have."""

from typing import Any

import pandas as pd

from rig.stats.breakeven import token_contrast
from rig.stats.frames import FIGURES, mean
from rig.stats.intervals import METHODS
from rig.stats.quality import quality

COMPARED = ["prompt_tokens", "cached_tokens", "uncached_tokens", "output_tokens", "wall_s"]
COMPARED += ["model_s", "energy_j", "net_energy_j"]
MIN_REPOSITORIES = 8


def contrast(
    name: str, base: pd.DataFrame, arm: pd.DataFrame, live: bool, intervals: str = "jackknife"
) -> dict[str, Any]:
    base, arm = (frame.set_index(["task", "repeat"]) for frame in (base, arm))
    pairs = base.index.intersection(arm.index).sort_values()
    if not live:  # with fixed turns, an attempt that overflowed lacks calls that the other made
        cut = [side.loc[pairs, "status"].to_numpy() == "ContextOverflow" for side in (base, arm)]
        pairs = pairs[~(cut[0] | cut[1])]
    base, arm = base.loc[pairs], arm.loc[pairs]
    delta = arm[FIGURES] - base[FIGURES]
    # Repeats of a task are never independent; tasks of a repository may not be.
    by_repository = base["repo"].nunique() >= MIN_REPOSITORIES
    method = METHODS[intervals](
        list(base["repo"] if by_repository else pairs.get_level_values("task"))
    )

    result: dict[str, Any] = {"name": name, "pairs": len(pairs)}
    for figure in COMPARED:
        result[f"delta_{figure}"] = mean(delta[figure])
        result[f"delta_{figure}_ci"] = method.mean(delta[figure].to_numpy())
    # The verdict turns on exact signs, which sums of whole numbers have and their means may not.
    tokens = token_contrast(_token_sums(base), _token_sums(arm))
    result |= {key: value for key, value in tokens.items() if key not in result}
    if result["rho_star"] is not None:
        result["rho_star_ci"] = method.ratio(
            delta["prompt_tokens"].to_numpy(), delta["cached_tokens"].to_numpy()
        )
    result |= quality(base["resolved"], arm["resolved"], method, live)
    return result | {
        "clusters": method.clusters,
        "clustered_by": "repository" if by_repository else "task",
    }


def _token_sums(side: pd.DataFrame) -> tuple[float | None, float | None]:
    prompt, cached = (
        None if mean(side[figure]) is None else float(side[figure].sum())
        for figure in ("prompt_tokens", "cached_tokens")
    )
    return prompt, cached
