"""Gives the answer: which arm to use or to try, what that is worth, and what would change it.

`ranking.py` finds the winner at each load. This file turns the winners into one piece of advice:

- `keep` the baseline, if no arm wins at more than half of the loads.
- `use` the winner, if its quality is proven and even the low end of its saving is above zero.
- Otherwise give the winner a `trial`, which in a live run means more tasks.

The *doubts* are the sentences after the answer that say what could change it.

The source "measured" means a live model. Scripted and replayed runs are measured too, but their
turns are fixed, so they show nothing of quality. A summary has `own_provider` if it is predicted
from the counts that the provider of the logs gave.
"""

import re
import shlex
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from rig.core.grammar import counted, listed
from rig.core.notes import Note, note
from rig.record.reader import Record
from rig.report.answer.break_evens import about_break_evens, meaning_of_rho, sweeps_rho
from rig.report.answer.comparisons import about_better_arms, about_gate, about_settling
from rig.report.answer.ranking import Ranking, RowsByArm
from rig.report.answer.source import about_source
from rig.report.answer.winner_doubts import about_unknown_rereading, about_winner
from rig.report.notes.of_arm import never_acted
from rig.report.tables.text import load_label
from rig.results.document import Arm, Bounds, Point, Recommendation, Summary
from rig.results.figures import Compared, figure
from rig.results.saving import Saving
from rig.settings.study import Load
from rig.wire.providers import UPSTREAMS, rules_of

Advice = Literal["use", "trial", "keep"]

FIGURE_NAMES = {
    "cost": "the bill",
    "net_energy_j": "GPU energy above idle",
    "wall_s": "wall time",
    "uncached_tokens": "prefill",
}
MOST_PASSED_OVER = 2  # So many arms that lost get a sentence each.


@dataclass
class _Decision:
    """The advice on one arm, before the sentences that every recommendation shares are added."""

    arm: str
    advice: Advice
    answer: str
    doubts: list[str]
    saving: Saving | None = None
    tied: list[str] | None = None
    next_command: str | None = None


def advice_of(
    arm: str | None,
    by: Compared,
    advice: Advice | None,
    answer: list[str],
    *,
    saving: float | None = None,
    saving_ci: Bounds = None,
    saving_range: Bounds = None,
    tied: list[str] | None = None,
    doubts: list[str] | None = None,
    next_command: str | None = None,
) -> Recommendation:
    """Return a recommendation as `--json` prints it. `answer` is a list of sentences.

    A proxy's trial and the summary's placeholder use it too, so that all have the same keys.
    """
    doubts = doubts or []
    sentences = answer + doubts
    if next_command:
        sentences.append(f"Next: {next_command}")
    return {
        "saving": saving,
        "saving_ci": saving_ci,
        "saving_range": saving_range,
        "tied": tied or [],
        "arm": arm,
        "arm_at_first_load": arm,
        "by": by,
        "advice": advice,
        "doubts": doubts,
        "next": next_command,
        "answer": " ".join(answer),
        "sentence": " ".join(sentences),
    }


def recommend(summary: Summary, record: Record, loads: Mapping[Load, RowsByArm]) -> Recommendation:
    """Return the recommendation for any run but a proxy's trial."""
    rankings = _rank_each_load(summary, record, loads)
    if not any(ranking.savings for ranking in rankings):
        return _nothing_to_recommend(summary)

    decision = _decide(summary, record, rankings)
    doubts = decision.doubts
    if summary["source"] == "measured":
        # A live run is made to learn about quality, so that comes first.
        doubts = [*_about_grades(summary, first=decision.arm), *doubts]
    if summary["ranked_by"] == "uncached_tokens":
        doubts.append(
            "The advice goes by prefill, since time and cost are unknown. For cost, add --prices. "
            "For estimated seconds and joules, use rig predict with --card."
        )
    answer = [decision.answer, *_about_untested(record, loads)]
    if decision.advice == "keep" and summary["source"] == "measured":
        answer += about_better_arms(summary)
    if sweeps_rho(summary):
        answer.append(meaning_of_rho(summary))
    saving = decision.saving
    recommendation = advice_of(
        decision.arm,
        summary["ranked_by"],
        decision.advice,
        [*answer, about_source(summary, record)],
        saving=saving.share if saving else None,
        saving_ci=saving.bounds if saving else None,
        saving_range=saving.range if saving else None,
        tied=decision.tied,
        doubts=doubts,
        next_command=decision.next_command,
    )
    first = next(each for each in rankings if each.rows is loads[record.manifest.loads[0]])
    recommendation["arm_at_first_load"] = first.winner or first.baseline
    return recommendation


def _about_untested(record: Record, loads: Mapping[Load, RowsByArm]) -> Iterator[str]:
    """Yield a sentence on the arms that never acted, which have neither won nor lost."""
    rows = loads[record.manifest.loads[0]]
    names = [arm.name for arm in record.manifest.arms if never_acted(arm, rows[arm.name], record)]
    if len(names) == 1:
        yield f"But {names[0]} is untested: it never changed a prompt."
    elif names:
        yield f"But {counted(len(names), 'policies')} are untested: they never changed a prompt."


def _rank_each_load(
    summary: Summary, record: Record, loads: Mapping[Load, RowsByArm]
) -> list[Ranking]:
    """Return a ranking for each load of a sweep, or the one ranking of a run without a sweep."""
    points: list[Point] = summary["sweep"]["points"] if summary["sweep"] else [summary]
    rankings = []
    for point in points:
        load = Load(point["rho"], point["concurrency"], point["blocks"])
        rankings.append(Ranking(summary, point, loads[load], record.manifest))
    return rankings


def _nothing_to_recommend(summary: Summary) -> Recommendation:
    """Return the recommendation for a run in which no arm's saving is known."""
    if len(summary["arms"]) > 1:
        answer = (
            "There is nothing to recommend: no two policies have finished the same task with known "
            "counts."
        )
    elif summary["proxied"]:
        answer = (
            "This recording has one policy, so there is nothing to compare. Give its folder to "
            "rig explain for the lost cache hits, or to rig predict for another policy."
        )
    else:
        answer = (
            "There is one policy, so there is nothing to compare. To add one, use --policy lean."
        )
    return advice_of(None, summary["ranked_by"], None, [answer])


def _decide(summary: Summary, record: Record, rankings: list[Ranking]) -> _Decision:
    """Choose the arm that wins at over half of the loads, or else the baseline."""
    wins = Counter(ranking.winner for ranking in rankings if ranking.winner)
    if not wins:
        return _keep_for_lack_of_winner(rankings)

    winner = max(wins, key=lambda name: wins[name])
    won = [ranking for ranking in rankings if ranking.winner == winner]
    own_load = _users_own_load(summary, rankings)
    if own_load and own_load.winner:
        return _use_or_try(summary, record, rankings, own_load.winner)
    # A trial at the logs' provider would meet today's cache, whatever wins on a worse one.
    may_vote = not (own_load and sweeps_rho(summary))
    if may_vote and len(won) > len(rankings) / 2:
        return _use_or_try(summary, record, rankings, winner)

    if may_vote and (steady := _steady_saver(summary, record, rankings)):
        for other in sorted(wins.keys() - {steady.arm}):
            its_wins = [ranking for ranking in rankings if ranking.winner == other]
            steady.doubts.insert(0, f"{other} is better still at {_loads_of(summary, its_wins)}.")
        return steady

    baseline = summary["baseline"]
    answer = f"{winner} clearly wins only at {_loads_of(summary, won)}."
    if unwon := [ranking for ranking in rankings if not ranking.winner]:
        answer = f"Keep {baseline} at {_loads_of(summary, unwon)}. {answer}"
    if sweeps_rho(summary) and all(ranking.point["rho"] < 1 for ranking in won):
        answer = f"Keep {baseline}. {winner} clearly wins only if the cache loses many of its hits."
    doubts = [f"{winner} {_worth_over_sweep(summary, rankings, winner)}"]
    doubts += about_unknown_rereading(won[-1], winner)
    doubts += _unclear_gain_in_sweep(rankings, winner)
    doubts += [*about_break_evens(summary, won[-1].contrasts[winner]), *_passed_over(won[-1])]
    return _Decision(baseline, "keep", answer, doubts)


def _users_own_load(summary: Summary, rankings: list[Ranking]) -> Ranking | None:
    """Return the ranking at the one load of a sweep that the user has, if that is known.

    That is ρ = 1 at the logs' own provider. It is also the most agents of a prediction, if the
    others are the lower powers of two, which the rig adds by itself.
    """
    if sweeps_rho(summary) and summary["own_provider"]:
        return next((each for each in rankings if each.point["rho"] == 1), None)
    *fewer, most = sorted(rankings, key=lambda each: each.point["concurrency"])
    powers = [2**power for power in range((most.point["concurrency"] - 1).bit_length())]
    were_added = bool(powers) and powers == [each.point["concurrency"] for each in fewer]
    return most if were_added and summary["source"] == "predicted" else None


def _steady_saver(summary: Summary, record: Record, rankings: list[Ranking]) -> _Decision | None:
    """Advise an arm that beats the baseline at over half of the loads, though others beat it."""
    best: tuple[str, list[Ranking]] | None = None
    most_wins = len(rankings) / 2
    for name in rankings[-1].candidates:
        against_baseline = [ranking.with_only(name) for ranking in rankings]
        wins = sum(ranking.winner == name for ranking in against_baseline)
        if wins > most_wins:
            best = name, against_baseline
            most_wins = wins
    if not best:
        return None
    name, against_baseline = best
    return _use_or_try(summary, record, against_baseline, name)


def _loads_of(summary: Summary, rankings: list[Ranking]) -> str:
    assert summary["sweep"]
    swept = summary["sweep"]["over"]
    return listed([load_label(swept, ranking.point[swept]) for ranking in rankings])


def _keep_for_lack_of_winner(rankings: list[Ranking]) -> _Decision:
    """Advise keeping the baseline, and say how near the best arm came at the last load."""
    ranking = rankings[-1]
    baseline = ranking.baseline
    where = ", under any of the loads on the cache that were tried" if len(rankings) > 1 else ""
    cost_name = FIGURE_NAMES[ranking.ranked_by]
    answer = f"Keep {baseline}: no policy clearly beats it on {cost_name}{where}."

    doubts = _passed_over(ranking)
    nearest_arms = ranking.eligible or ranking.candidates
    if nearest_arms:
        break_evens = about_break_evens(ranking.summary, ranking.contrasts[nearest_arms[0]])
        doubts = doubts or _unclear_gain_in_sweep(rankings, nearest_arms[0])
        # A sweep's charts show those break-evens, so their account comes first.
        doubts = break_evens + doubts if len(rankings) > 1 else doubts + break_evens
    return _Decision(baseline, "keep", answer, doubts, saving=ranking.held_out_saving)


def _unclear_gain_in_sweep(rankings: list[Ranking], name: str) -> list[str]:
    """Return why an arm does not win at a load where a sweep's table shows it to save.

    Of several such loads, it is the one with the largest saving.
    """
    lost = [each for each in rankings if name in each.savings and each.winner != name]
    gains = [each for each in lost if each.savings[name].share > 0]
    sweep = rankings[0].summary["sweep"]
    if not gains or not sweep:
        return []
    best = max(gains, key=lambda ranking: ranking.savings[name].share)
    label = load_label(sweep["over"], best.point[sweep["over"]])
    saving = best.savings[name].share
    return [f"At {label}, {name} saves {saving:.1%}, but {best.objection_to(name)}."]


def _use_or_try(
    summary: Summary, record: Record, rankings: list[Ranking], winner: str
) -> _Decision:
    """Advise using the winner if both its quality and its saving are sure, or else trying it.

    In a sweep, the saving and the doubts are those of the last load at which it won.

    To win, the saving's `bounds` had to be above zero, if it has any, and they allow only for the
    choice of tasks. `use` goes by the wider `range`, which also allows for how much work an agent
    may redo.
    """
    won = [ranking for ranking in rankings if ranking.winner == winner]
    last_won = won[-1]
    saving = last_won.held_out_saving
    assert saving  # Nothing wins without one.

    quality_is_proven = all(ranking.is_proven(winner) for ranking in won)
    saves_at_worst = saving.range[0] > 0
    advice: Advice = "trial"
    next_command = None
    if quality_is_proven and saves_at_worst:
        advice = "use"
        opening = f"Use {winner}"
    elif last_won.is_live and quality_is_proven:
        opening = f"The saving of {winner} is not yet sure, so it is worth more tasks"
    elif last_won.is_live:
        opening = f"The quality of {winner} is not yet decided, so it is worth more tasks"
    else:
        opening = f"{winner} is worth a trial"
        policies = [last_won.arms[name]["policy"] for name in (last_won.baseline, winner)]
        has_run_live = winner in record.manifest.live_calls
        next_command = _command_to_try(summary, policies, has_run_live)

    if len(rankings) > 1:
        worth = f"it {_worth_over_sweep(summary, rankings, winner)}"
    else:
        worth = _worth_at_one_load(summary, last_won, saving)
    return _Decision(
        winner,
        advice,
        answer=f"{opening}: {worth}",
        doubts=[*about_winner(last_won, winner, saving), *_passed_over(last_won)],
        saving=saving,
        tied=last_won.tied,
        next_command=next_command,
    )


def _passed_over(ranking: Ranking) -> list[str]:
    """Return why the first few arms lost that look cheaper."""
    reasons = list(ranking.passed_over())
    return reasons[:MOST_PASSED_OVER]


def _about_grades(summary: Summary, first: str) -> list[str]:
    """Return the verdict on each graded arm's quality, beginning with the arm named `first`."""
    graded = [contrast for contrast in summary["contrasts"] if contrast["graded_pairs"]]
    graded.sort(key=lambda contrast: contrast["name"] != first)
    verdicts = [about_gate(contrast, live=True) for contrast in graded]
    if graded:
        verdicts[0] += about_settling(graded[0])
    return verdicts


def _worth_at_one_load(summary: Summary, ranking: Ranking, saving: Saving) -> str:
    """Return the end of the answer: the winner's saving as a share and as an amount.

    Recordings are a user's real work, so their amount is a total. Tasks are only a sample.
    """
    shown = figure(ranking.ranked_by, summary["prices"])
    if summary["recordings"]:
        attempts = ranking.arms[ranking.baseline]["attempts"]
        amount = f"{shown.amount(saving.amount * attempts)} in all"
    else:
        amount = f"{shown.amount(saving.amount)} an attempt, over {counted(saving.tasks, 'tasks')}"
    verb = "should save" if saving.rests_on_redone_work else "saves"
    return (
        f"it {verb} {saving.share:.1%} of {FIGURE_NAMES[ranking.ranked_by]} against "
        f"{ranking.baseline} ({_uncertainty(saving)}), which is {amount}."
    )


def _uncertainty(saving: Saving) -> str:
    """Return a saving's range if it depends on how much an agent redoes, or else its interval."""
    if saving.rests_on_redone_work:
        least, most = saving.range
        text = f"range {least:z.1%} to {most:z.1%}"
        if least <= 0:
            text += ", so it may save nothing"
        return text
    if saving.bounds:
        low, high = saving.bounds
        return f"95% interval {low:.1%} to {high:.1%}"
    return "with too little data for an interval"


def _worth_over_sweep(summary: Summary, rankings: list[Ranking], winner: str) -> str:
    """Return what follows the winner's name: where it saves how much, and what to do elsewhere."""
    assert summary["sweep"]
    swept = summary["sweep"]["over"]
    won_loads = []
    shares = []
    other_loads_by_advice: dict[str, list[str]] = {}
    for ranking in rankings:
        label = load_label(swept, ranking.point[swept])
        if ranking.winner == winner and ranking.held_out_saving:
            won_loads.append(label)
            shares.append(ranking.held_out_saving.share)
        else:
            advice = f"{ranking.winner} is better" if ranking.winner else f"keep {ranking.baseline}"
            other_loads_by_advice.setdefault(advice, []).append(label)

    least = f"{min(shares):.1%}"
    most = f"{max(shares):.1%}"
    span = least if least == most else f"between {least} and {most}"
    text = (
        f"should save {span} of {FIGURE_NAMES[summary['ranked_by']]} against "
        f"{summary['baseline']} at {listed(won_loads)}"
    )
    savings = [each.held_out_saving for each in rankings if each.winner == winner]
    if any(each and each.rests_on_redone_work and each.range[0] <= 0 for each in savings):
        text += ", though an agent that rereads more than most may save nothing"
    for advice, labels in other_loads_by_advice.items():
        text += f". At {listed(labels)}, {advice}"
    return f"{text}."


def _command_to_try(summary: Summary, policies: list[str], has_run_live: bool) -> str:
    """Return the command that compares these policies with a live model.

    A proxy's trial shows what a live agent saves, and `rig run quality` gives the grades. The
    upstream stays a placeholder unless the logs' own provider is known.
    """
    flags = policy_flags(policies)
    if summary["source"] == "scripted" or has_run_live:  # Only the grades are missing.
        return f"rig run quality {flags}"
    first_model = summary["model"].partition(" and ")[0]
    provider = rules_of(first_model).provider
    url = "YOUR_SERVERS_URL" if summary["own_provider"] else "http://127.0.0.1:8000"
    if summary["own_provider"] and provider:
        url = UPSTREAMS.get(provider, url)
    return f"rig proxy --upstream {url} {flags}"


def policy_flags(policies: list[str]) -> str:
    """Return a `--policy` flag for each policy, quoted for a shell."""
    return " ".join(f"--policy {shlex.quote(policy)}" for policy in policies)


def cheapest_settings(summary: Summary) -> Iterator[Note]:
    """Yield a note that names the cheapest arm of each policy tried with several settings.

    The summary lists it among its notes. An arm has no rank if its cost is unknown or it did less
    work than the others.
    """
    ranked_by = summary["ranked_by"]
    arms_by_policy: dict[str, list[Arm]] = {}
    for arm in summary["arms"]:
        # This matches one built-in policy with settings, and no chain of policies joined by "+".
        match = re.fullmatch(r"(?P<policy>[a-z-]+):[^+]+", arm["policy"])
        if arm["rank"] and match:
            arms_by_policy.setdefault(match["policy"], []).append(arm)
    for policy, arms in arms_by_policy.items():
        if len(arms) > 1:
            cheapest = min(arms, key=lambda arm: arm[ranked_by])
            yield note(
                "cheapest_setting",
                settings=len(arms),
                policy=policy,
                arm=cheapest["name"],
                figure=FIGURE_NAMES[ranked_by],
            )
