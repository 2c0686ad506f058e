"""Gives the answer of a study with several agents: which arm costs least for each task resolved.

That arm is advised only if it is clearly cheaper than the baseline, and has passed the quality gate
against it. An agent that solves only the easy tasks, and quickly, would otherwise win.
"""

from collections.abc import Iterator

from rig.core.grammar import counted, listed
from rig.record.reader import Record
from rig.report.answer.comparisons import (
    about_better_arms,
    about_gate,
    between_agents,
    costs,
    is_better,
    sentence,
)
from rig.report.answer.ranking import RowsByArm
from rig.report.answer.recommendation import FIGURE_NAMES, Advice, advice_of
from rig.report.answer.source import about_source
from rig.results.agents import Compare, Ratio, per_resolved_ratio
from rig.results.document import Arm, Contrast, Recommendation, Summary, difference
from rig.results.figures import figure
from rig.results.pairs import Pairs, paired
from rig.results.saving import LEAST_SAVING

CHANCE_OF_FALSE_WINNER = 0.05


def goes_by_tasks_resolved(summary: Summary) -> bool:
    """Return whether a live study of one agent must be judged as one of several agents is.

    Where an arm resolves clearly more tasks, the cost of an attempt would favour giving up early.
    """
    graded = [contrast for contrast in summary["contrasts"] if contrast["graded_pairs"]]
    if summary["source"] != "measured" or summary["sweep"] or not graded:
        return False
    bounds = [contrast["delta_quality_points_ci"] for contrast in graded]
    has_better_arm = any(each and each[0] > 0 for each in bounds)
    return has_better_arm or bool(summary["agents"])


def recommend_agent(
    summary: Summary, record: Record, rows: RowsByArm, compare: Compare
) -> Recommendation:
    """Return the recommendation for a study with several agents, at its first load."""
    by = summary["ranked_by"]
    baseline = summary["baseline"]

    def ratio_of(name: str, base: str, confidence: float = 0.95) -> Ratio | None:
        pairs = Pairs(*paired(rows[base], rows[name], live=True), summary["intervals"])
        return per_resolved_ratio(pairs, by, confidence)

    candidates = _candidates(summary)
    if not candidates:
        return advice_of(None, by, None, [_why_nothing(summary)])
    best = min(candidates, key=lambda arm: arm["per_resolved"][by])
    name = best["name"]
    # The best of many arms looks better than it is, so each comparison gets a share of the risk.
    confidence = 1 - CHANCE_OF_FALSE_WINNER / (len(summary["arms"]) - 1)
    rivals = [arm["name"] for arm in candidates if arm is not best]
    tied = [rival for rival in rivals if not _is_clear(ratio_of(name, rival, confidence))]

    amount = figure(by, summary["prices"]).amount(best["per_resolved"][by])
    finding = f"{name} needs the least {FIGURE_NAMES[by]} for each task resolved: {amount}"
    if by == "cost":
        finding = f"{name} has the lowest bill for each task resolved: {amount}"
    doubts = [f"{name} is not clearly cheaper than {listed(tied)}."] if tied else []

    advice: Advice = "keep"
    ratio = None
    if name == baseline:
        answer = f"Keep {baseline}. {finding}."
    else:
        ratio = ratio_of(name, baseline)
        against_baseline = compare(name, baseline)
        is_cheaper = _is_clear(ratio_of(name, baseline, confidence))
        advice, opening = _advice_on(against_baseline, is_cheaper, baseline_solves=bool(ratio))
        answer = f"{opening} {finding}{_against(ratio, baseline)}."
        if against_baseline["graded_pairs"]:
            doubts.insert(0, f"Against {baseline}: {about_gate(against_baseline, True)}")
    better_arms = about_better_arms(summary) if advice == "keep" else []
    return advice_of(
        baseline if advice == "keep" else name,
        by,
        advice,
        [answer, *better_arms, about_source(summary, record)],
        saving=1 - ratio.value if ratio else None,
        saving_ci=[1 - bound for bound in reversed(ratio.bounds)]
        if ratio and ratio.bounds
        else None,
        tied=tied,
        doubts=[*doubts, *_about_policies(summary)],
    )


def _policies(summary: Summary) -> list[Contrast]:
    """Return the contrast of each policy with its own agent's first arm."""
    return summary["agents"]["policies"] if summary["agents"] else summary["contrasts"]


def _candidates(summary: Summary) -> list[Arm]:
    """Return the arms that resolved a task, less any policy that is worse than its agent alone."""
    policies = _policies(summary)
    worse = {contrast["name"] for contrast in policies if contrast["decision"] == "worse"}
    kept = [arm for arm in summary["arms"] if arm["name"] not in worse]
    # Tasks differ in cost, so an arm that lacks some cannot be set beside the others.
    most_attempts = max(arm["attempts"] for arm in kept)
    complete = [arm for arm in kept if arm["attempts"] == most_attempts]
    if len(complete) == 1:
        return []
    return [arm for arm in complete if arm["per_resolved"][summary["ranked_by"]]]


def _why_nothing(summary: Summary) -> str:
    arms = summary["arms"]
    if not any(arm["attempts"] for arm in arms):
        reason = "no attempt has ended"
    elif len({arm["attempts"] for arm in arms}) > 1:
        reason = (
            "the arms have done different numbers of tasks, so their costs for a task resolved "
            "cannot be compared. --details compares each pair on the tasks that both did"
        )
    elif any(arm["resolved"] is None for arm in arms):
        reason = "the attempts are not graded"
    else:
        reason = "no arm resolved a task"
    return f"There is nothing to recommend: {reason}."


def _is_clear(ratio: Ratio | None) -> bool:
    """Return whether an arm is cheaper by enough to matter, and by more than chance."""
    if not ratio or not ratio.bounds:
        return False
    return ratio.bounds[1] < 1 and ratio.value <= 1 - LEAST_SAVING


def _advice_on(contrast: Contrast, is_cheaper: bool, baseline_solves: bool) -> tuple[Advice, str]:
    """Return the advice on the cheapest arm, and the answer's first sentence."""
    name = contrast["name"]
    baseline = contrast["baseline"]
    if not baseline_solves:
        return "trial", f"Run {name} on more tasks. So far, {baseline} has resolved none."
    if contrast["decision"] == "worse":
        return "keep", f"Keep {baseline}, which resolves more tasks than the cheapest arm."
    if not is_cheaper and is_better(contrast):
        return "use", f"Use {name}, which resolves clearly more tasks."
    if not is_cheaper:
        return "keep", f"Keep {baseline}: no arm is clearly cheaper for each task resolved."
    if contrast["decision"] == "pass":
        return "use", f"Use {name}."
    return "trial", f"The quality of {name} is not yet decided, so it is worth more tasks."


def _against(ratio: Ratio | None, baseline: str) -> str:
    """Return a clause that sets the cheapest arm's figure against the baseline's."""
    if not ratio:
        return ""
    interval = "too few tasks for an interval"
    if ratio.bounds:
        low, high = ratio.bounds
        interval = f"95% interval {low:.2f} to {high:.2f}"
    tasks = counted(ratio.tasks, "tasks")
    return f", which is {ratio.value:.2f} times that of {baseline} ({interval}, over {tasks})"


def _about_policies(summary: Summary) -> Iterator[str]:
    """Yield for each policy what it changes in the ranked figure, agent by agent."""
    by = summary["ranked_by"]
    changes = []
    for contrast in _policies(summary):
        change = difference(contrast, by)
        if change.delta is not None and change.baseline:
            is_sure = change.bounds and not change.bounds[0] <= 0 <= change.bounds[1]
            doubt = "" if is_sure else " (may be chance)"
            changes.append(f"{contrast['name']} {change.delta / change.baseline:+.0%}{doubt}")
    if changes:
        yield (
            f"Against its own agent's first arm, a policy changes {FIGURE_NAMES[by]} an attempt "
            f"by: {', '.join(changes)}."
        )


def about_own_breaks(summary: Summary) -> Iterator[str]:
    """Yield where and why each agent breaks its own cache, as its first arm shows."""
    if not summary["agents"]:
        return
    for arm in summary["arms"]:
        if arm["name"] not in summary["agents"]["baselines"]:
            continue
        for cause in arm["own_breaks"] or ():
            yield (
                f"{arm['name']} breaks its own cache in {cause['attempts']} of "
                f"{counted(arm['attempts'], 'attempts')}, usually first at call "
                f"{cause['first_call']}, and so prefills {cause['tokens']:,.0f} tokens more an "
                f"attempt. The cause: {cause['cause']}."
            )


def about_agents(summary: Summary) -> Iterator[str]:
    """Yield a paragraph on each policy within its agent, and on each agent against the first."""
    agents = summary["agents"]
    if not agents:
        return
    for contrast in agents["policies"]:
        verdict = sentence(contrast, summary["source"])
        yield f"Against {contrast['baseline']}: {verdict} {costs(contrast, summary['prices'])}"
    for contrast in agents["between"]:
        yield between_agents(contrast, summary["prices"])
