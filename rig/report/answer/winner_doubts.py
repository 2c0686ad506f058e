"""Words what could undo the advice for an arm that wins: rereading, waiting and forgetting."""

from collections.abc import Iterator
from statistics import fmean

from rig.core.grammar import counted, listed
from rig.report.answer.break_evens import about_break_evens
from rig.report.answer.comparisons import about_gate
from rig.report.answer.ranking import Ranking
from rig.report.words import compactions_of, duration
from rig.results.document import Arm, Summary
from rig.results.saving import Saving

ROUNDING_ERROR = 1e-9  # Two shares that differ by no more than this are the same.


def about_winner(ranking: Ranking, winner: str, held_out_saving: Saving) -> Iterator[str]:
    """Yield the doubts about the winner itself."""
    if tied := ranking.tied:
        yield f"It ties with {listed(tied)}."
    yield from _about_extra_calls(ranking, winner)
    yield from _about_waiting(ranking.summary, ranking.arms[winner])
    yield from about_break_evens(ranking.summary, ranking.contrasts[winner])
    yield from ranking.about_rival(winner)

    forgetting = _about_forgetting(ranking, winner)
    quality = _about_quality(ranking, winner)
    yield f"{forgetting} {quality}" if quality else forgetting

    share_on_all_tasks = ranking.savings[winner].share
    if abs(held_out_saving.share - share_on_all_tasks) > ROUNDING_ERROR:
        yield (
            f"As the best of {len(ranking.eligible)} policies it seems to save "
            f"{share_on_all_tasks:.1%}. The figure above is from tasks left out of the choice."
        )


def _about_extra_calls(ranking: Ranking, name: str) -> Iterator[str]:
    """Yield how many more calls to expect under an arm, and how many would undo its saving."""
    arm = ranking.arms[name]
    break_even_share = ranking.contrasts[name]["break_even_extra_calls"]
    # A live run has made its extra calls, and an arm that hides nothing causes none.
    if ranking.is_live or arm["hides"] is False or not break_even_share:
        return
    limit = f"{break_even_share:.0%} more calls would cancel the saving."
    if unknown := about_unknown_rereading(ranking, name):
        yield f"{unknown[0]} {limit}"
        return
    text = f"Expect {arm['expected_extra_calls'] / arm['calls']:.0%} more calls"
    least, most = (calls / arm["calls"] for calls in arm["expected_extra_calls_range"])
    if least < most:
        basis = "95% interval" if name in ranking.manifest.live_calls else "agents vary, from"
        text += f" ({basis} {least:+z.0%} to {most:+z.0%})"
    yield f"{text}, to reread what is hidden. {limit}"


def about_unknown_rereading(ranking: Ranking, name: str) -> list[str]:
    """Return a doubt if an arm hides text, and its figures have no rereading for lack of facts."""
    arm = ranking.arms[name]
    has_no_basis = arm["facts_kept"] is None and not arm["expected_extra_calls"]
    is_measured = ranking.is_live or name in ranking.manifest.live_calls
    if has_no_basis and not is_measured and arm["hides"] is not False:
        return ["These conversations cannot show how much the agent would reread."]
    return []


def _about_waiting(summary: Summary, arm: Arm) -> Iterator[str]:
    """Yield how long a user would wait in all for an arm's summaries, if that is estimated."""
    compaction = summary["compaction"]
    if not arm["added_wait_s"] or not compaction:
        return
    summaries = counted(round(arm["policy_calls"] * arm["attempts"]), "summaries")
    waiting = duration(arm["added_wait_s"] * arm["attempts"])
    source = compactions_of(compaction["seen"])
    yield f"You would wait {waiting} more, for {summaries}, going by {source}."


def _about_forgetting(ranking: Ranking, name: str) -> str:
    """Return a sentence on the facts that an arm forgets, or else on what it fetched again."""
    arm = ranking.arms[name]
    if arm["facts_kept"] is not None:
        # A prediction for many agents plays each recording several times.
        tasks = ranking.manifest.tasks
        used_facts = arm["used_facts"] * fmean(not task.copy_of for task in tasks)
        lost_facts = round(used_facts * (1 - arm["facts_kept"]))
        lost = f"{lost_facts:,}" if lost_facts else "none"
        facts = counted(round(used_facts), "facts")
        return f"It forgets {lost} of the {facts} that the agent read and later used."
    if arm["refetches"] is not None:
        baseline_refetches = ranking.arms[ranking.baseline]["refetches"]
        return (
            f"It fetched again what it had dropped {arm['refetches']:.1f} times an attempt, "
            f"against {baseline_refetches:.1f}."
        )
    return "The agent used no fact that it had read, so what this forgets is unknown."


def _about_quality(ranking: Ranking, name: str) -> str | None:
    """Return a sentence on what is known of an arm's quality apart from its grades."""
    contrast = ranking.contrasts[name]
    if ranking.is_harmless(name):
        return "It hides nothing from the model."
    if contrast["graded_pairs"]:
        return None  # `_about_grades` tells those, for all the arms of a live run.
    if ranking.is_proven(name):
        return "Its quality was as good as the baseline's in your live run."
    return about_gate(contrast, ranking.is_live)
