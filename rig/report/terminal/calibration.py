"""Words what `rig calibrate` found. A *profile* is its fit of a call's seconds and joules."""

from collections.abc import Iterator
from typing import Any

from rig.core.grammar import counted
from rig.core.terminal import wrapped
from rig.record.profile import USUAL_PROMPT
from rig.report.terminal.layout import aligned

# Each term of the fit has a label, and the number of tokens for which its coefficient is shown.
TERMS = {
    "call": ("A fixed part", 1),
    "context": ("Each prompt token, cached or not", 1),
    "uncached": ("Each uncached prompt token", 1),
    "uncached_x_context": ("  and more, per 1,000 tokens before it", 1000),
    "output": ("Each output token", 1),
    "output_x_context": ("  and more, per 1,000 tokens before it", 1000),
}
# Each fit has a heading, a noun, and the factor from its own unit to the heading's.
FITS = {
    "seconds": ("Milliseconds", "time", 1000),
    "net_joules": ("Joules above idle", "energy", 1),
}


def profile_text(profile: dict[str, Any], folder: str) -> str:
    """Return whether the profile can be used, what was fitted, and how well it fits."""
    is_long_enough = profile["largest"]["prompt_tokens"] >= USUAL_PROMPT
    lines = wrapped(_verdict(profile, folder, is_long_enough))
    lines += ["", *aligned(_rows(profile)), ""]
    for point in [*_about_errors(profile), *profile["notes"]]:
        lines += wrapped(point, "- ")
    if not is_long_enough:
        lines += wrapped(
            "Next: calibrate on longer prompts. Give rig calibrate a folder of your agent's logs, "
            "or more --minutes, with another --out. Then give its profile to rig predict, "
            "with --profile."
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
            f" That is too short to predict an agent, whose prompts have about {USUAL_PROMPT:,}."
        )
    return f"{text} The profile, a fit of what a call takes, is in {folder}."


def _rows(profile: dict[str, Any]) -> list[list[str]]:
    """Return the table of the fits' coefficients."""
    fits = {key: fit for key, fit in FITS.items() if profile[key]}
    rows = [["A call takes the sum of", *(heading for heading, _, _ in fits.values())]]
    for term, (label, tokens) in TERMS.items():
        amounts = [profile[key]["per"][term] * tokens * scale for key, (*_, scale) in fits.items()]
        rows.append([label, *(f"{float(f'{amount:.3g}'):g}" for amount in amounts)])
    return rows


def _about_errors(profile: dict[str, Any]) -> Iterator[str]:
    """Yield how far off each fit is, on what it was not fitted to."""
    for key, (_, noun, _) in FITS.items():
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
