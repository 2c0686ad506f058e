"""Where a policy's saving in prompt tokens is eaten up by the cache hits that it loses."""

import math
from typing import Any

from rig.core.errors import BadInput


def judge(delta_prompt: float | None, delta_cached: float | None) -> tuple[str, float | None]:
    """The verdict on ΔU(ρ) = ΔP - ρ·ΔC over 0 ≤ ρ ≤ 1, and ρ* if it changes sign in between."""
    if delta_prompt is None or delta_cached is None:
        return "unknown", None
    no_cache, this_cache = delta_prompt, delta_prompt - delta_cached
    if no_cache < 0 < this_cache:
        return "saves_below", delta_prompt / delta_cached
    if this_cache < 0 < no_cache:
        return "saves_above", delta_prompt / delta_cached
    if no_cache == this_cache == 0:
        return "same", None
    return ("always_saves" if no_cache + this_cache < 0 else "always_costs"), None


def token_contrast(
    baseline: tuple[float | None, float | None], arm: tuple[float | None, float | None]
) -> dict[str, Any]:
    """The token figures of a contrast, from each side's prompt and cached tokens."""
    (p0, c0), (p1, c1) = baseline, arm
    u0, u1 = _minus(p0, c0), _minus(p1, c1)
    delta_prompt, delta_cached = _minus(p1, p0), _minus(c1, c0)
    verdict, rho_star = judge(delta_prompt, delta_cached)
    return {
        "delta_prompt_tokens": delta_prompt,
        "delta_cached_tokens": delta_cached,
        "delta_uncached_tokens": _minus(u1, u0),
        "prompt_ratio": p1 / p0 if p0 and p1 is not None else None,
        "uncached_ratio": u1 / u0 if u0 and u1 is not None else None,
        "rho_star": rho_star,
        "rho_star_ci": None,
        "verdict": verdict,
        "gate": None,
    }


def breakeven(baseline: tuple[float, float], policy: tuple[float, float]) -> dict[str, Any]:
    """Compare two (prompt tokens, cached tokens) totals. Gives one entry of `contrasts`."""
    for name, (prompt, cached) in {"baseline": baseline, "policy": policy}.items():
        if not (math.isfinite(prompt) and 0 <= cached <= prompt):
            raise BadInput(
                f"the {name} has {prompt:g} prompt and {cached:g} cached tokens. Prompt tokens "
                "include the cached ones, so they need 0 ≤ cached ≤ prompt."
            )
    return {"name": "policy", "pairs": None, **token_contrast(baseline, policy)}


def _minus(a: float | None, b: float | None) -> float | None:
    return None if a is None or b is None else a - b
