"""Puts a contrast, which is one arm's differences from its baseline, into plain words.

ρ is the share of the run's cache hits that the reader's own cache would still serve. ρ* is the
break-even: the ρ at which the arm and the baseline cost the same. A contrast's `verdict` says on
which side of ρ* the arm saves.

A *pair* is an arm's attempt and the baseline's at the same task. A *cluster* is a group of pairs
that an interval counts as one. The *quality gate* is the test of whether an arm does the tasks as
well as the baseline. The source "measured" means a live model. Scripted and replayed runs are
measured too, but their turns are fixed, so they show nothing of quality.
"""

from collections.abc import Iterator
from typing import Any

from rig.core.grammar import counted, listed
from rig.record.gate_decisions import GATE_MIN_SUCCESSES, GATE_MIN_TASKS
from rig.report.tables.text import rho_text
from rig.report.words import with_source
from rig.results.contrast import BREAK_EVENS
from rig.results.document import Bounds, Contrast, Summary, break_even, difference
from rig.results.figures import Compared, figure
from rig.results.intervals import MIN_CLUSTERS
from rig.results.quality import MIN_LOST_TASKS

# The figures whose differences are told, each with the words that follow its amount.
COSTS: dict[Compared, str] = {
    "uncached_tokens": "",
    "wall_s": "",
    "net_energy_j": " above idle",
    "cost": " in cost",
}
MOST_ESTIMATED_ARMS = 6
GAINS = {
    "cost": "It is cheaper",
    "time": "It is quicker",
    "energy": "It uses less energy",
}
WHERE_IT_GAINS = {
    "saves_below": "only where ρ is under",
    "saves_above": "only where ρ is over",
    "always_saves": "at any ρ",
    "always_costs": "at no ρ",
}


def sentence(contrast: Contrast, source: str = "measured") -> str:
    """Return the verdict on one policy. It carries its source, because it will be quoted alone."""
    name = contrast["name"]
    if contrast["verdict"] == "unknown":
        lack = "no pair is complete" if contrast["pairs"] == 0 else "its cached tokens are unknown"
        text = f"{name} cannot be judged: {lack}."
    elif contrast["verdict"] == "same" and not difference(contrast, "uncached_tokens").delta:
        text = f"{name} sends and prefills exactly as many tokens as the baseline."
    else:
        text = f"{name} {_token_changes(contrast)}{_load_and_alone(contrast)}"
        text += f" {_where_it_saves_prefill(contrast)}{_doubt_about_prefill(contrast)}"
    text += _about_quality(contrast)
    return with_source(text, source)


def _token_changes(contrast: Contrast) -> str:
    """Return a clause such as "sends 30% fewer tokens but prefills 12% more"."""
    sent_delta = difference(contrast, "prompt_tokens").delta
    prefilled_delta = difference(contrast, "uncached_tokens").delta
    sent = _change_in_words(contrast["prompt_ratio"], sent_delta)
    prefilled = _change_in_words(contrast["uncached_ratio"], prefilled_delta)
    signs_differ = sent_delta * prefilled_delta < 0
    conjunction = "but" if signs_differ else "and"
    return f"sends {sent} tokens {conjunction} prefills {prefilled}"


def _load_and_alone(contrast: Contrast) -> str:
    """Return the end of the sentence on tokens, and under load what is prefilled without it.

    The two are told apart since ρ* comes from the hits that an agent has with no other traffic.
    """
    if not contrast.get("load"):
        return "."
    delta = difference(contrast, "prompt_tokens").delta - contrast["delta_cached_tokens_alone"]
    alone = _change_in_words(contrast["uncached_ratio_alone"], delta)
    return f" {contrast['load']}. With no other traffic, it prefills {alone}."


def _change_in_words(ratio: float | None, delta: float) -> str:
    """Return a change as "12% fewer" or "2.5x as many", or as a count if it has no ratio."""
    if delta == 0:
        return "as many"
    direction = "more" if delta > 0 else "fewer"
    if ratio is None:
        return f"{abs(delta):,.0f} {direction}"
    if ratio >= 2:
        return f"{ratio:.1f}x as many"
    percent = abs(ratio - 1) * 100
    return f"{percent:.2g}% {direction}" if percent < 1 else f"{percent:.0f}% {direction}"


def _where_it_saves_prefill(contrast: Contrast) -> str:
    """Return a sentence on the values of ρ at which an arm prefills less than the baseline."""
    verdict = contrast["verdict"]
    if contrast.get("load"):  # The sentence before this one is then about the hits when alone.
        hits = "those hits"
        hits_in_full = "those hits"
    else:
        hits = "these hits"
        hits_in_full = "the hits seen here"
    if verdict == "same":
        return "It has no break-even."
    if verdict == "always_saves":
        return f"It never costs extra prefill, whatever share of {hits} your cache serves."
    if verdict == "always_costs":
        return f"It never saves prefill, whatever share of {hits} your cache serves."

    rho = contrast["rho_star"]
    decimals = len(rho_text(rho).partition(".")[2])
    percent_decimals = decimals - 2
    side = "under" if verdict == "saves_below" else "over"
    if bounds := contrast["rho_star_ci"]:
        interval = f", 95% interval {bounds[0]:.{decimals}f} to {bounds[1]:.{decimals}f}"
    elif contrast.get("clusters", 0) >= MIN_CLUSTERS:
        interval = ", with no bounded interval: the change in hits may be zero"
    else:
        interval = ""
    return (
        f"It saves prefill only if {side} {rho:.{percent_decimals}%} of {hits_in_full} survive "
        f"on your cache (ρ* = {rho:.{decimals}f}{interval})."
    )


def _doubt_about_prefill(contrast: Contrast) -> str:
    """Return a space and a sentence if the change in prefill may be chance, or else nothing."""
    if contrast["pairs"] is None:
        return ""
    bounds = difference(contrast, "uncached_tokens").bounds
    if bounds is None:
        return f" Too few tasks for an interval: {contrast['clusters']}, of {MIN_CLUSTERS} needed."
    if _spans_zero(bounds):
        return (
            f" The change in prefill may be chance (95% interval {bounds[0]:+,.0f} to "
            f"{bounds[1]:+,.0f} tokens an attempt)."
        )
    return ""


def _spans_zero(bounds: Bounds) -> bool:
    """Tell whether there is an interval, and zero lies strictly inside it."""
    return bool(bounds and bounds[0] < 0 < bounds[1])


def _about_quality(contrast: Contrast) -> str:
    """Return a space and the sentences on an arm's grades, or nothing if it has none."""
    if not contrast.get("graded_pairs"):
        return ""
    better = contrast["arm_better"]
    worse = contrast["baseline_better"]
    pairs = contrast["graded_pairs"]
    if contrast["only_arm_resolved"] is None:
        tally = f"It scored higher on {better} of {pairs}, and lower on {worse}."
    else:
        tally = f"It alone resolved {better} of {pairs}, and the baseline alone {worse}."
    return f" {about_gate(contrast, live=True)} {tally}{about_settling(contrast)}"


def about_settling(contrast: Contrast) -> str:
    """Return a space and a sentence on the tasks that would decide an undecided quality."""
    if not contrast["gate"] or contrast["decision"]:
        return ""
    tasks = contrast["tasks_to_settle"]
    return (
        f" If it is as good as the baseline, about {tasks:,} independent tasks in all would show "
        f"that it loses at most {contrast['gate_points']:g} points, going by how often the two "
        "have differed so far."
    )


def costs(contrast: Contrast, prices: dict[str, Any] | None = None, with_rho: bool = True) -> str:
    """Return the differences for an attempt, their break-evens, and the share of facts kept.

    The reports print this beneath the verdict of `sentence`, which covers only tokens and quality.
    """
    amounts = list(_amounts(contrast, prices))
    text = f"An attempt: {', '.join(amounts)}." if amounts else ""
    if with_rho:
        for gain in _where_it_gains(contrast):
            text += f" {gain}"
    facts_kept = contrast.get("facts_kept")
    if facts_kept is not None and facts_kept < 1:
        share = figure("facts_kept").number(facts_kept)
        text += f" It keeps {share} of the facts that the agent later used."
    return text


def _amounts(contrast: Contrast, prices: dict[str, Any] | None) -> Iterator[str]:
    """Yield each known difference in `COSTS`, with its sign, its unit and its interval."""
    for key, suffix in COSTS.items():
        change = difference(contrast, key)
        if change.delta is None:
            continue
        shown = figure(key, prices)
        text = shown.amount(change.delta, "+") + suffix
        if change.bounds:
            low, high = change.bounds
            text += f" ({shown.number(low, '+')} to {shown.number(high, '+')})"
        yield text


def _where_it_gains(contrast: Contrast) -> Iterator[str]:
    """Yield a sentence each on the values of ρ at which an arm saves money, time and energy."""
    for resource, key in BREAK_EVENS.items():
        verdict, rho, rho_bounds = break_even(contrast, resource)
        if verdict not in WHERE_IT_GAINS:
            continue
        text = f"{GAINS[resource]} {WHERE_IT_GAINS[verdict]}"
        if rho is not None:
            text += f" {rho_text(rho)}"
        if rho_bounds:
            text += f" ({rho_bounds[0]:.2f} to {rho_bounds[1]:.2f})"
        elif _spans_zero(difference(contrast, key).bounds):
            text += ", though that may be chance"
        yield f"{text}."


def about_caching(summary: Summary) -> Iterator[str]:
    """Yield a paragraph on each further contrast of a study whose arms differ in caching."""
    uncached_arms = {arm["name"] for arm in summary["arms"] if arm["uncached"]}
    for contrast in summary["caching"]:
        if contrast["changes"] == "caching":
            topic = "on against off"
        elif contrast["name"] in uncached_arms:
            topic = "off in both"
        else:
            topic = "on in both"
        opening = f"Prefix caching {topic}: {contrast['name']}, against {contrast['baseline']},"
        if difference(contrast, "uncached_tokens").delta is None:
            yield f"{opening} cannot be judged: no pair is complete."
            continue
        load = f" {contrast['load']}" if contrast["load"] else ""
        # With no hits on one side or both, a break-even in ρ would mislead.
        amounts = costs(contrast, summary["prices"], with_rho=False)
        text = f"{opening} {_token_changes(contrast)}{load}.{_about_quality(contrast)} {amounts}"
        yield with_source(text, summary["source"])


def between_agents(contrast: Contrast, prices: dict[str, Any] | None) -> str:
    """Return a paragraph on an arm against another agent's under the same policy."""
    opening = f"{contrast['name']}, against {contrast['baseline']},"
    if difference(contrast, "uncached_tokens").delta is None:
        return f"{opening} cannot be judged: no pair is complete."
    changes = _token_changes(contrast)
    return f"{opening} {changes}.{_about_quality(contrast)} {costs(contrast, prices)}"


def about_the_run(summary: Summary) -> Iterator[str]:
    """Yield how far two copies of one arm differ, the run's progress, and its time on indexes.

    The full report ends with these, since they concern no single policy. Two copies differ only by
    chance, which shows how large a difference must be to mean anything.
    """
    for twin in summary["noise_floor"]:
        text = (
            f"Noise floor: {twin['name']} is {twin['baseline']} again. "
            f"{costs(twin, summary['prices'])}"
        )
        if twin["arm_better"] is not None:
            disagreements = twin["arm_better"] + twin["baseline_better"]
            tasks = counted(twin["graded_pairs"], "tasks")
            text += f" They disagree on {disagreements} of {tasks}."
        yield text
    yield from about_progress(summary)
    if summary["index_s"] is not None:
        yield f"Building the indexes took {summary['index_s']:,.1f} s, which no arm is charged."


def about_progress(summary: Summary) -> Iterator[str]:
    """Yield how much of an unfinished run is done, and nothing for a finished one.

    A report can be made at any time, so its reader must learn that the figures may still change.
    """
    done = summary["valid_attempts"]
    planned = summary["planned_attempts"]
    if done >= planned:
        return
    text = f"{done} of {counted(planned, 'attempts')} are done."
    if summary["study_hours"]:
        text += f" At this pace, the whole study takes {summary['study_hours']:,.2f} hours."
    yield text


def about_elsewhere(estimate: dict[str, Any]) -> str:
    """Return the seconds and joules that the run's calls would take on another card and model.

    A study asks for this with `also_estimate`. The margins are those of the first timed arm.
    """
    model = estimate["model"].rpartition("/")[2]
    opening = f"Estimated, not measured, for {model} on one {estimate['card']}:"
    timed_arms = [arm for arm in estimate["arms"] if arm["model_s"] is not None]
    if not timed_arms:
        return f"{opening} no attempt has the counts that an estimate needs."
    first, *others = timed_arms[:MOST_ESTIMATED_ARMS]
    time_margin = first["model_s_ci"][1] / first["model_s"] - 1
    energy_margin = first["energy_j_ci"][1] / first["energy_j"] - 1
    text = (
        f"{opening} an attempt's calls take {first['model_s']:,.1f} s (±{time_margin:.0%}) and "
        f"{first['energy_j']:,.0f} J in all (±{energy_margin:.0%}) under {first['name']}."
    )
    if not others:
        return text
    changes = [
        f"{arm['model_s'] / first['model_s'] - 1:+z.0%} under {arm['name']}" for arm in others
    ]
    return (
        f"The changes in time depend on the hardware. {text} On that card, with the same steps, "
        f"the time changes by {listed(changes)}."
    )


def is_better(contrast: Contrast) -> bool:
    """Tell whether an arm has passed the quality gate, and beats the baseline beyond chance."""
    bounds = contrast["delta_quality_points_ci"]
    return bool(contrast["decision"] == "pass" and bounds and bounds[0] > 0)


def about_better_arms(summary: Summary) -> list[str]:
    """Return a sentence if others do the tasks better than a baseline that is kept for its cost."""
    better = [contrast["name"] for contrast in summary["contrasts"] if is_better(contrast)]
    if not better:
        return []
    baseline = summary["baseline"]
    return [f"But {baseline} does the tasks clearly worse than {listed(better)}, so weigh that."]


def about_gate(contrast: Contrast, live: bool) -> str:
    """Return the quality gate's decision on an arm with its evidence, or why there is none."""
    if not live:
        return "Only a live model can show its effect on quality."
    subject = f"The quality of {contrast['name']} is"
    if not contrast["graded_pairs"]:
        return f"{subject} not yet decided: the attempts are not all graded."
    bounds = contrast["delta_quality_points_ci"]
    evidence = _evidence_of_quality(contrast)
    if is_better(contrast):
        return f"{subject} better than the baseline's: {evidence}."
    if contrast["decision"] == "pass":
        margin = f"{contrast['gate_points']:g} percentage points"
        return f"{subject} as good as the baseline's, within {margin}: {evidence}."
    if contrast["decision"] == "worse":
        return f"{subject} worse than the baseline's: {evidence}."

    text = f"{subject} not yet decided: {evidence}."
    if bounds and bounds[1] < 0:
        # An interval from so few disagreements does not hold, and would read as a verdict.
        pairs = counted(contrast["graded_pairs"], "pairs")
        text = (
            f"{subject} not yet decided: in {pairs} of attempts, it did worse than the baseline in "
            f"{contrast['baseline_better']} and better in {contrast['arm_better']}. That may be "
            f"chance: to be called worse, a policy needs at least {MIN_LOST_TASKS} such losses, "
            "and clearly more losses than wins. More tasks would decide it."
        )
    if contrast["gate"] is None:
        text += (
            f" To pass takes at least {GATE_MIN_TASKS} tasks, of which the baseline resolves "
            f"{GATE_MIN_SUCCESSES}."
        )
    return text


def _evidence_of_quality(contrast: Contrast) -> str:
    """Return the change in an arm's grades, with the attempts behind it and its interval."""
    measure = "mean score" if contrast["only_arm_resolved"] is None else "share of tasks resolved"
    pairs = counted(contrast["graded_pairs"], "pairs")
    text = (
        f"its {measure} differs by {contrast['delta_quality_points']:+.1f} percentage points, "
        f"over {pairs} of attempts"
    )
    if bounds := contrast["delta_quality_points_ci"]:
        kind = "95% bounds at any look" if contrast["gate_at_any_look"] else "95% interval"
        text += f" ({kind} {bounds[0]:+.1f} to {bounds[1]:+.1f})"
    return text
