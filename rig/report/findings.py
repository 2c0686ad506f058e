"""What a sweep or a calibration found, in plain words."""

from collections.abc import Iterator
from typing import Any

from rig.core.grammar import singular
from rig.stats.document import Figures, Summary

FIGURES = {
    "uncached_tokens": "uncached tokens",
    "wall_s": "wall time",
    "model_s": "model time",
    "net_energy_j": "energy above idle",
    "cost": "cost",
}
NO_CROSSING = {"always_saves": "it saves throughout", "always_costs": "it never saves"}


def about_sweep(summary: Summary) -> Iterator[str]:
    sweep, source = summary["sweep"], summary["source"]
    if not sweep:
        return
    for finding in sweep["findings"]:
        text = WORDS[sweep["over"]](finding)
        yield singular(text if source == "measured" else f"{text} [{source}]")


def _crossings(finding: Figures) -> str:
    parts = []
    for figure, found in finding["crossings"].items():
        if found is None:
            continue
        if found["rho"] is None:
            where = f"no crossing ({NO_CROSSING.get(found['verdict'], 'there is no difference')})"
        else:
            bounds = found["rho_ci"]
            interval = "95% interval {:.2f} to {:.2f}".format(*bounds) if bounds else "no interval"
            side = "below" if found["verdict"] == "saves_below" else "above"
            where = f"it saves {side} ρ = {found['rho']:.2f} ({interval})"
        parts.append(f"In {FIGURES[figure]}, {where}.")
    if not parts:
        return f"{finding['name']} has no crossing yet: that needs a pair with hits at every ρ."
    low, high = finding["achieved_range"]
    return " ".join([f"{finding['name']}, over achieved ρ from {low:.2f} to {high:.2f}:", *parts])


def _agents(finding: Figures) -> str:
    name, tried, first = finding["name"], finding["tried"], finding["pays_from"]
    if not tried:
        return f"{name} cannot be judged at any number of agents: no pair is complete."
    start = f"In {FIGURES[finding['figure']]} on this cache, {name}"
    listed = f"(tried: {', '.join(map(str, tried))})"
    if not finding["pays_at"]:
        return f"{start} does not pay with any number of agents {listed}."
    if finding["pays_at"] == tried:
        return f"{start} pays with every number of agents {listed}."
    if first is None or first != finding["pays_at"][0]:
        return f"{start} pays only with {', '.join(map(str, finding['pays_at']))} agents {listed}."
    fewer = tried[tried.index(first) - 1]
    return f"{start} pays from {first} agents, and not yet with {fewer} {listed}."


def _sizes(finding: Figures) -> str:
    pays, tried = (", ".join(f"{n:,}" for n in finding[key]) for key in ("pays_at", "tried"))
    where = f"pays with {pays} blocks" if pays else "does not pay with any size of cache"
    return f"In {FIGURES[finding['figure']]}, {finding['name']} {where} (tried: {tried})."


WORDS = {"rho": _crossings, "concurrency": _agents, "blocks": _sizes}


def about_profile(profile: dict[str, Any]) -> Iterator[str]:
    largest = profile["largest"]
    yield (
        f"{profile['model']} on {profile['conditions'].get('engine')}: {profile['calls']} calls, "
        f"of up to {largest['prompt_tokens']:,.0f} prompt, {largest['uncached_tokens']:,.0f} "
        f"uncached and {largest['output_tokens']:,.0f} output tokens."
    )
    for unit, fit in (
        ("Seconds", profile["seconds"]),
        ("Joules above idle", profile["net_joules"]),
    ):
        if fit:
            yield f"{unit}, for one of each:"
            yield from (f"  {term.replace('_', ' '):20}{n:.3g}" for term, n in fit["per"].items())
            calls = f"{fit['call_error']:.1%} on calls (median), " if fit["call_error"] else ""
            yield f"  Held-out error: {calls}{fit['attempt_error']:.1%} on attempts (RMS)."
    if steps := profile["steps"]:
        yield (
            f"Batches of up to {steps['largest_batch']} requests were measured too. Held-out "
            f"error: {steps['error']:.1%} on a batch's time (RMS)."
        )
    yield f"Reading a cached token costs {profile['ratio']:.2g} of the time of prefilling it."
    yield from (f"Note: {note}" for note in profile["notes"])
