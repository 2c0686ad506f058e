"""Words what `rig calibrate` found. A *profile* is its fit of a call's seconds and joules."""

from collections.abc import Iterator
from typing import Any

from rig.core.grammar import counted
from rig.core.terminal import wrapped
from rig.record.profile import USUAL_PROMPT
from rig.report.terminal.layout import legend

CONTEXT_TOKENS = 1000  # What a token's context adds is shown for so many tokens of it.
# Each fit has a noun, a unit, and the factor from the profile's own unit to that one.
FITS = {
    "seconds": ("time", "ms", 1000),
    "net_joules": ("energy above idle", "J", 1),
}


def profile_text(profile: dict[str, Any], folder: str) -> str:
    """Return whether the profile can be used, what was fitted, and how well it fits."""
    is_long_enough = profile["largest"]["prompt_tokens"] >= USUAL_PROMPT
    lines = wrapped(_verdict(profile, folder, is_long_enough))
    lines.append("")
    for key, (noun, unit, factor) in FITS.items():
        if profile[key]:
            parts = _parts_of_a_call(profile[key]["per"], unit, factor)
            lines += [f"A call's {noun} is the sum of:", *legend(parts), ""]
    for point in [*_about_errors(profile), *profile["notes"]]:
        lines += wrapped(point, "- ")
    if not is_long_enough:
        lines += wrapped(
            "Next: calibrate on longer prompts. Give rig calibrate a folder of your agent's logs, "
            "or more --minutes, with another --out. Then give that --out to rig predict, "
            "as --profile."
        )
        return "\n".join(lines)
    lines += wrapped(
        f"In a prompt of {USUAL_PROMPT:,} tokens, which is usual for an agent, a cached token "
        f"takes {profile['ratio']:.1%} of an uncached token's time.",
        "- ",
    )
    return "\n".join([*lines, f"Next: rig predict --profile {folder}"])


def _verdict(profile: dict[str, Any], folder: str, is_long_enough: bool) -> str:
    """Return what was measured, and whether that reaches the size of an agent's prompts."""
    text = (
        f"Timed {counted(profile['calls'], 'calls')} of {profile['model']} "
        f"({profile['conditions'].get('engine')}), with prompts of up to "
        f"{profile['largest']['prompt_tokens']:,.0f} tokens."
    )
    if not is_long_enough:
        text += (
            f" That is too short for predictions: a typical agent's prompt has about "
            f"{USUAL_PROMPT:,} tokens, and yours may have more."
        )
    return f"{text} The profile, a fit of what a call takes, is in {folder}."


def _parts_of_a_call(per: dict[str, float], unit: str, factor: int) -> dict[str, str]:
    """Return what each part of a call takes, given the coefficients of a fit."""

    def amount(coefficient: float) -> str:
        rounded = float(f"{coefficient * factor:.3g}")
        return f"{rounded:g} {unit}"

    def with_context(term: str) -> str:
        added = amount(per[f"{term}_x_context"] * CONTEXT_TOKENS)
        return f"{amount(per[term])}, plus {added} per {CONTEXT_TOKENS:,} tokens that precede it"

    return {
        "The call itself": amount(per["call"]),
        "Each prompt token, cached or not": amount(per["context"]),
        "Each uncached prompt token": with_context("uncached"),
        "Each output token": with_context("output"),
    }


def _about_errors(profile: dict[str, Any]) -> Iterator[str]:
    """Yield how far off each fit is, on what it was not fitted to."""
    for key, (noun, _, _) in FITS.items():
        fit = profile[key]
        if not fit:
            continue
        error = f"{fit['attempt_error']:.1%} off for a whole conversation"
        if fit["call_error"]:
            error = f"{fit['call_error']:.1%} off for one call, and {error}"
        yield f"On conversations left out of the fit, the {noun} is typically {error}."
    if steps := profile["steps"]:
        yield (
            f"Batches of up to {steps['largest_batch']} requests were measured too. For a batch "
            f"left out of the fit, the time is typically {steps['error']:.1%} off."
        )
