"""Gives the result of a proxy's trial, as a recommendation and as a table.

A trial assigns each of a live agent's conversations to an arm at random, and compares the bills.
An arm's `settled` is "saves" or "loses" once that is beyond chance, and None until then. A trial
grades nothing, so it never advises `use`.
"""

from dataclasses import replace
from typing import Any

from rig.core.grammar import counted
from rig.report.answer.recommendation import Advice, advice_of, policy_flags
from rig.results.document import Recommendation, Summary
from rig.results.figures import UNKNOWN, figure
from rig.results.trial import FEWEST

AT_ANY_TIME = (
    "This is measured on your live agent, and the interval stays valid however often you look."
)
AT_USUAL_PRICES = (
    " Not every call has a known price, so a cached token counts 0.1 and an output token 5."
)
MOST_WORTH_WAITING_FOR = 10_000  # conversations
# A sure saving goes before an unsettled one of any size, and a sure loss comes last.
SETTLED_ORDER = {"saves": 0, None: 1, "loses": 2}


def recommend_from(trial: dict[str, Any], summary: Summary) -> Recommendation:
    """Return the recommendation on a trial's best arm, or say why there is none yet.

    The summary uses this in place of `recommend`, since a trial's arms have different conversations
    and so no pairs. A trial has prices of its own where the run's bill is unknown.
    """
    if any(arm["cost"] is None for arm in trial["arms"]):
        answer = (
            "No saving can be told: the server did not report all the counts that a bill needs."
        )
        return advice_of(None, "cost", None, [answer])

    source = AT_ANY_TIME
    if trial["prices"] != summary["prices"]:
        source += AT_USUAL_PRICES
    judged = [arm for arm in trial["arms"] if arm["saving"] is not None]
    baseline = next(arm for arm in trial["arms"] if arm["name"] == summary["baseline"])
    broken = about_not_compared(trial, summary["baseline"])
    if any(arm["not_compared"] == "baseline_breaks_off" for arm in trial["arms"]):
        opening = f"Do not rely on {baseline['name']}: its conversations break off."
        return advice_of(None, "cost", None, [opening, *broken, source])
    if broken and not judged:
        sentences = [f"Keep {baseline['name']}.", *broken, source]
        return advice_of(baseline["name"], "cost", "keep", sentences)
    if not judged:
        answer = f"Too early to say: each policy needs {FEWEST} conversations long enough to edit."
        return advice_of(None, "cost", None, [answer, source])

    best = min(judged, key=lambda arm: (SETTLED_ORDER[arm["settled"]], -arm["saving"]))
    effect = _effect_on_bill(best, trial["prices"])
    chosen = baseline["name"]
    command = None
    advice: Advice = "trial"
    if best["settled"] == "saves":
        chosen = best["name"]
        answer = f"Settled: {effect}. Its quality is not yet decided, since a trial grades nothing."
        policies = {arm["name"]: arm["policy"] for arm in summary["arms"]}
        flags = policy_flags([policies[baseline["name"]], policies[chosen]])
        command = f"rig run quality {flags}"
    elif best["settled"] == "loses":
        advice = "keep"
        answer = f"Keep {baseline['name']}. It is settled that {effect}."
    else:
        answer = (
            f"Not settled: no clear difference shows, so keep {baseline['name']} for now. "
            f"So far {effect}. "
            f"{_about_settling(best['conversations_to_settle'])}"
        )
    return advice_of(
        chosen,
        "cost",
        advice,
        [answer, *broken, source],
        saving=best["saving"],
        saving_ci=best["saving_ci"],
        saving_range=best["saving_ci"],
        doubts=_about_behaviour(best, baseline),
        next_command=command,
    )


def about_not_compared(trial: dict[str, Any], baseline_name: str) -> list[str]:
    """Return why each arm has no saving, whose bill says nothing of its policy."""
    baseline = next(arm for arm in trial["arms"] if arm["name"] == baseline_name)
    sentences = []
    for arm in trial["arms"]:
        if arm["not_compared"] == "untested":
            sentences.append(
                f"This trial does not test {arm['name']}: the server refused its edit, or it "
                f"failed, at the end of {arm['passed_unedited']} of its "
                f"{counted(arm['conversations'], 'conversations')}. Mend that before you go on."
            )
        elif arm["not_compared"]:
            sentences.append(
                f"Under {arm['name']}, {counted(arm['broke_off'], 'conversations')} ended in a "
                f"failed request, against {baseline['broke_off']} under {baseline_name}. The bills "
                "are not compared, since an agent that gives up spends less."
            )
    return sentences


def _about_settling(more_conversations: int | None) -> str:
    """Return whether the trial is worth going on with. The number is rough, and so is rounded."""
    if not more_conversations or more_conversations > MOST_WORTH_WAITING_FOR:
        return (
            "The true change may be anywhere in that interval. If it is as small as it looks so "
            f"far, settling it takes over {MOST_WORTH_WAITING_FOR:,} more conversations, so try "
            "another policy."
        )
    rounded = int(float(f"{more_conversations:.2g}"))
    return (
        f"If that rate holds, about {counted(rounded, 'more conversations')} would settle it. To "
        "go on with the trial, run the same rig proxy command again."
    )


def _effect_on_bill(arm: dict[str, Any], prices: dict[str, Any]) -> str:
    """Return a clause that names an arm, and says what it saves or adds, with the interval."""
    least_saved, most_saved = arm["saving_ci"]
    interval = f"95% interval {-most_saved:+z.0%} to {-least_saved:+z.0%}"
    text = f"{arm['name']} changes the bill by {-arm['saving']:+z.1%} ({interval})"
    if arm["saving"] >= 1:
        return text
    # The saving is a share of what the arm's conversations would have cost under the baseline.
    saved = arm["cost"] / (1 - arm["saving"]) - arm["cost"]
    amount = figure("cost", prices).amount(abs(saved))
    direction = "less" if saved > 0 else "more"
    conversations = counted(arm["conversations"], "conversations")
    return f"{text}, or about {amount} {direction} on its {conversations}"


def _about_behaviour(arm: dict[str, Any], baseline: dict[str, Any]) -> list[str]:
    """Return what the edits alone are worth, and how to read the repeats and errors.

    A trial grades nothing, so those are its only signs that a policy hinders the agent.
    """
    return [
        f"If the agent took the same steps under both, {arm['name']} would change the bill by an "
        f"estimated {-arm['saving_on_same_turns']:+z.1%}. The measured change also includes "
        "any change in the agent's calls, and chance.",
        f"A trial cannot tell whether tasks were done as well. If {arm['name']} has many more "
        f"repeats or errors than {baseline['name']}, suspect that they were not.",
    ]


def trial_rows(trial: dict[str, Any]) -> list[list[str]]:
    """Return the trial's table: a header, then a row for each arm.

    The terminal and the page both show it, so its cells are plain text.
    """
    cost = figure("cost", trial["prices"])
    changes = ["Change in cost", "Change in calls"]
    rows = [
        [
            "Policy",
            *changes,
            "Conversations",
            "Repeats",
            "Errors",
            replace(cost, label="Mean cost").heading,
        ]
    ]
    for arm in trial["arms"]:
        repeats = UNKNOWN if arm["repeated_share"] is None else f"{arm['repeated_share']:.1%}"
        rows.append(
            [
                arm["name"],
                _change_in_cost(arm),
                _share_with_interval(arm["more_calls"], arm["more_calls_ci"]),
                f"{arm['conversations']:,}",
                repeats,
                str(arm["errors"]),
                cost.number(_mean_cost(arm)),
            ]
        )
    return rows


def _mean_cost(arm: dict[str, Any]) -> float | None:
    """Return the cost of one conversation. Totals would mislead, since arms differ in size."""
    if arm["cost"] is None or not arm["conversations"]:
        return None
    return float(arm["cost"] / arm["conversations"])


def _change_in_cost(arm: dict[str, Any]) -> str:
    """Return an arm's saving with its sign turned, as every other table gives a change."""
    if arm["saving"] is None:
        return ""
    least_saved, most_saved = arm["saving_ci"]
    return _share_with_interval(-arm["saving"], [-most_saved, -least_saved])


def _share_with_interval(share: float | None, bounds: list[float]) -> str:
    """Return a share as "+12.0% (+3% to +20%)", or nothing if it is unknown."""
    if share is None:
        return ""
    low, high = bounds
    return f"{share:+z.1%} ({low:+z.0%} to {high:+z.0%})"
