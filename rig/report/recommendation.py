"""The answer: which arm to use, on what it won, and what that is worth."""

import re
from collections.abc import Iterator
from typing import Any

from rig.core.grammar import counted
from rig.record.reader import Record
from rig.results.document import Arm, Contrast, Recommendation, Summary, difference
from rig.results.figures import Compared, figure
from rig.results.quality import GATE_POINTS

FIGURE_NAMES = {
    "cost": "the bill",
    "net_energy_j": "GPU energy above idle",
    "wall_s": "wall time",
    "uncached_tokens": "prefill",
}
LEAST_SAVING = 0.01
LEAST_FACTS_KEPT = 0.5
MANY_ARMS = 10
SOURCES = {
    "measured": "measured with a live model",
    "scripted": "measured on scripted turns",
    "replayed": "measured on recorded turns",
    "predicted": "predicted from recorded turns",
}
CACHE_KINDS = {
    frozenset[str](): "a",
    frozenset({"full"}): "a full-attention",
    frozenset({"window"}): "a sliding-window",
}


def recommend(summary: Summary, record: Record) -> Recommendation:
    arms = {arm["name"]: arm for arm in summary["arms"]}
    base, by = arms[summary["baseline"]], summary["ranked_by"]
    scope = f"This is {SOURCES[summary['source']]}, {_load(summary, record)}."
    if card := summary["estimated_for"]:
        scope += f" Seconds and joules are estimated for {card}."
    changes = [each for each in summary["contrasts"] if _saving(each, by) is not None]
    if not changes:
        lack = "no two arms have finished the same task with known counts"
        if len(arms) == 1:
            lack = "there is one arm. To try others on its turns, use rig predict --policy"
        return {"arm": None, "by": by, "sentence": f"There is nothing to recommend: {lack}."}
    # The baseline under another name can win only by chance, and hindsight cannot be adopted.
    no_choice = {t["name"] for t in summary["noise_floor"] if t["baseline"] == base["name"]}
    no_choice |= {name for name, arm in arms.items() if arm["policy"].startswith("hindsight")}
    savings = {each["name"]: _saving(each, by) or 0 for each in changes}
    savers = [
        each for each in changes if savings[each["name"]] > 0 and each["name"] not in no_choice
    ]
    savers.sort(key=lambda each: -savings[each["name"]])
    exact = summary["source"] == "predicted" or (
        summary["source"] != "measured" and by in ("cost", "uncached_tokens")
    )
    passed_over, winner = [], None
    for each in savers:
        if not (objection := _objection(each, arms[each["name"]], by, exact)):
            winner = each
            break
        passed_over.append(f"{each['name']} saves {savings[each['name']]:.1%}, but {objection}.")
    if winner:
        sentences = list(_about_winner(winner, arms[winner["name"]], base, by, summary))
    else:
        sentences = [f"Keep {base['name']}: no policy clearly beats it on {FIGURE_NAMES[by]}."]
    sentences += passed_over[:2]
    if passed_over[2:]:
        sentences.append(f"The ranking has {counted(len(passed_over) - 2, 'more such arms')}.")
    sentences.append(scope)
    if by == "uncached_tokens":
        sentences.append(
            "Prefill leaves out the cost of reading cached tokens: for the bill give --prices, "
            "and for seconds and joules --card."
        )
    if summary["warnings"]:
        sentences.append("Read the warnings before you quote this.")
    return {"arm": (winner or base)["name"], "by": by, "sentence": " ".join(sentences)}


def _saving(change: Contrast, by: Compared) -> float | None:
    """As a share of what the baseline took on the same tasks."""
    delta, _, base = difference(change, by)
    return None if delta is None or not base else float(-delta / base)


def _objection(change: Contrast, arm: Arm, by: Compared, exact: bool) -> str | None:
    """Why an arm that saves is no clear winner. An `exact` figure is the same in every run."""
    bounds, quality = difference(change, by).bounds, change["delta_quality_points_ci"]
    if arm["rank"] is None:
        return "did less work than the others"
    if quality and quality[1] < 0:
        return f"does worse on the tasks, by {-change['delta_quality_points']:.1f} points"
    if arm["facts_kept"] is not None and arm["facts_kept"] < LEAST_FACTS_KEPT:
        return (
            f"keeps just {figure('facts_kept').number(arm['facts_kept'])} of the facts that the "
            "agent later used"
        )
    if bounds and bounds[1] >= 0:
        return "that may be chance"
    if not bounds and not exact:
        return "there are too few tasks or blocks to tell that from chance"
    return "that is too little to matter" if (_saving(change, by) or 0) < LEAST_SAVING else None


def _about_winner(
    change: Contrast, arm: Arm, base: Arm, by: Compared, summary: Summary
) -> Iterator[str]:
    delta, bounds, whole = difference(change, by)
    doubt = "with too little data for an interval"
    if bounds:
        doubt = f"95% interval {-bounds[1] / whole:.1%} to {-bounds[0] / whole:.1%}"
    yield (
        f"Use {arm['name']}: it saves {-delta / whole:.1%} of {FIGURE_NAMES[by]} against "
        f"{base['name']} ({doubt}), which is {figure(by, summary['prices']).amount(-delta)} an "
        "attempt."
    )
    if len(summary["arms"]) > MANY_ARMS:
        yield f"As the best of {len(summary['arms'])} arms, it may do less well on other tasks."
    if arm["facts_kept"] is not None:
        lost = round(arm["used_facts"] * (1 - arm["facts_kept"]))
        yield (
            f"It forgets {lost or 'none'} of the {counted(arm['used_facts'], 'facts')} (names, "
            "paths and numbers) that the agent read and later used."
        )
    elif arm["refetches"] is not None:
        yield (
            f"It fetched again what it had dropped {arm['refetches']:.1f} times an attempt, "
            f"against {base['refetches']:.1f}."
        )
    else:
        yield "The agent used no fact that it had read, so what this policy forgets is unknown."
    yield _quality(change, summary)


def _quality(change: Contrast, summary: Summary) -> str:
    if summary["source"] != "measured":
        return "Its effect on quality is unknown, since only a live model can show that."
    if change["gate"] is None:
        return "Its effect on quality is unknown: too few tasks are graded, or were solved."
    low, high = change["delta_quality_points_ci"]
    shown = "is" if change["gate"] == "pass" else "is not shown to be"
    return (
        f"Its quality {shown} within {GATE_POINTS} points of the baseline's (95% interval "
        f"{low:+.1f} to {high:+.1f})."
    )


def _load(summary: Summary, record: Record) -> str:
    setup = record.manifest.setup
    layout: dict[str, Any] = setup.details.get("layout", {}) if setup else {}
    agents = summary["concurrency"]
    kind = CACHE_KINDS.get(frozenset(layout.get("groups", ())), "a hybrid")
    if record.manifest.own_provider:
        cache = "the cache of the logs' own provider"
    elif hosted := layout.get("hosted"):
        cache = f"a provider's cache that expires after {hosted['expiry_s']:g} s"
    elif layout.get("caching") is False:
        cache = "no prefix cache"
    elif blocks := summary["blocks"] or layout.get("blocks"):
        cache = (
            f"{kind} cache of {blocks:,} blocks of "
            f"{counted(layout.get('block_size', 16), 'tokens')}"
        )
    else:
        cache = (
            f"{kind} cache that never fills"
            if summary["source"] == "predicted"
            else "the engine's own cache"
        )
    kept = f", which a call keeps with a chance of {summary['rho']:g}" * (summary["rho"] < 1)
    return f"for {'one agent' if agents == 1 else f'{agents} agents at once'} and {cache}{kept}"


def cheapest_settings(summary: Summary) -> Iterator[str]:
    """For each policy that was tried with several settings."""
    by, families = summary["ranked_by"], dict[str, list[Arm]]()
    for arm in summary["arms"]:
        if arm["rank"] and (built_in := re.fullmatch(r"([a-z-]+):[^+]+", arm["policy"])):
            families.setdefault(built_in[1], []).append(arm)
    for policy, arms in families.items():
        if arms[1:]:
            best = min(arms, key=lambda arm: arm[by])["name"]
            yield (
                f"Of {len(arms)} settings of {policy}, the cheapest is {best}, by "
                f"{FIGURE_NAMES[by]}."
            )
