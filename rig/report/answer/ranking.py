"""Decides which arm wins at one load, and says why the others do not.

The rules, in the order in which `Ranking` applies them (docs/method.md, "The recommendation"):

1. The *candidates* are the arms whose saving against the baseline is known, and that a user could
   adopt in its place.
2. A candidate is *eligible* unless it has a flaw that no saving makes up for.
3. In a live run, the arms of *proven* quality are the only eligible ones if they clearly save.
4. The eligible arm that saves most is the *winner*, if the *held-out* saving is *clear*.

A saving is of the expected cost, which adds the work that a live agent would redo to the cost *on
fixed turns*, where the agent takes the same steps under every arm. It is held out if the arm was
chosen on other tasks than those it is measured on. It is clear if it reaches `LEAST_SAVING` and
is not due to chance.

The source "measured" means a live model. Scripted and replayed runs are measured too, but their
turns are fixed, so they show nothing of quality.
"""

from collections.abc import Iterator, Mapping

from rig.record.schema import HUNG, Manifest
from rig.report.tables.text import cell
from rig.results.document import Point, Summary, difference
from rig.results.figures import figure
from rig.results.pairs import Pairs
from rig.results.quality import is_far_behind
from rig.results.rows import Row
from rig.results.saving import LEAST_SAVING, Saving, held_out, pairs_of, saving_of

# An arm cannot win if it keeps less than this share of the facts that the agent later used.
LEAST_FACTS_KEPT = 0.5
# A live agent that makes less than this share of the baseline's calls may be giving up early.
LEAST_SHARE_OF_CALLS = 0.95
# An arm saves "nearly as much" as the winner from this share of the winner's saving.
NEARLY_AS_MUCH = 2 / 3
# Only this many of the arms after the winner are checked for a tie with it.
MOST_TIED = 5

RowsByArm = Mapping[str, list[Row]]


class Ranking:
    """The arms at one load, and the winner among them if there is one.

    `did_worse` and `as_good` list policies, as a live run elsewhere has judged them.
    """

    def __init__(self, summary: Summary, point: Point, rows: RowsByArm, manifest: Manifest) -> None:
        self.summary = summary
        self.point = point
        self.rows = rows
        self.manifest = manifest
        self.did_worse: list[str] = manifest.study.get("did_worse", [])
        is_same_model = manifest.study.get("as_good_on") in (None, summary["model"])
        self.as_good: list[str] = manifest.study.get("as_good", []) if is_same_model else []
        self.baseline = summary["baseline"]
        self.ranked_by = summary["ranked_by"]
        self.arms = {arm["name"]: arm for arm in summary["arms"]}
        self.contrasts = {contrast["name"]: contrast for contrast in point["contrasts"]}
        self.is_live = summary["source"] == "measured"

        # Predictions, and token counts on fixed turns, are the same in every run. They can
        # therefore win even with too few tasks for an interval.
        is_fixed_count = not self.is_live and self.ranked_by in ("cost", "uncached_tokens")
        self.is_exact = is_fixed_count or summary["source"] == "predicted"

        self.savings = self._known_savings()
        self.candidates = self._candidates()
        self.eligible = self._eligible()
        # The best of many arms looks better than it is, so the held-out saving decides.
        self.held_out_saving = self._held_out_saving(self.eligible)
        self.winner = self.eligible[0] if self._is_clear(self.held_out_saving) else None

    def with_only(self, name: str) -> "Ranking":
        """Return the ranking that this load would have, if the arm had no rival."""
        contrasts = [each for each in self.point["contrasts"] if each["name"] == name]
        point: Point = {**self.point, "contrasts": contrasts}
        return Ranking(self.summary, point, self.rows, self.manifest)

    def _known_savings(self) -> dict[str, Saving]:
        """Return each arm's saving against the baseline, leaving out those that are unknown."""
        savings = {}
        for name in self.contrasts:
            saving = self._saving(name, against=self.baseline)
            if saving:
                savings[name] = saving
        return savings

    def _candidates(self) -> list[str]:
        """Return the arms that could replace the baseline, the largest saving first."""
        baseline_copies = {
            twin["name"]
            for twin in self.summary["noise_floor"]
            if twin["baseline"] == self.baseline
        }
        candidates = []
        for name in self.savings:
            if name in baseline_copies:
                continue  # The baseline under another name can win only by chance.
            if self.arms[name]["policy"].startswith("hindsight"):
                continue  # It needs to know the later turns, so nobody can adopt it.
            candidates.append(name)
        return sorted(candidates, key=lambda name: -self.savings[name].share)

    def _eligible(self) -> list[str]:
        """Return the candidates that may win, the largest saving first."""
        flawless = [name for name in self.candidates if not self._flaw(name)]
        if self.is_live:
            # An arm that can be used now goes before a cheaper one whose quality is undecided.
            proven = [name for name in flawless if self.is_proven(name)]
            if self._is_clear(self._held_out_saving(proven)):
                return proven
        return flawless

    def _flaw(self, name: str) -> str | None:
        """Return why an arm cannot win whatever it saves, as words that follow its name.

        An arm has no rank if its cost is unknown or it did less work than the others.
        """
        arm = self.arms[name]
        contrast = self.contrasts[name]
        lost_points = -(contrast["delta_quality_points"] or 0)
        if contrast["decision"] == "worse":
            return f"does worse on the tasks, by {lost_points:.1f} percentage points"
        if is_far_behind(contrast):
            return f"is {lost_points:.1f} percentage points behind on the tasks so far"
        if arm["policy"] in self.did_worse:
            return "did worse in your live run"
        if arm["rank"] is None:
            return "did less work than the others"
        if arm["facts_kept"] is not None and arm["facts_kept"] < LEAST_FACTS_KEPT:
            kept = cell(figure("facts_kept"), arm)
            return f"keeps too few of the facts that the agent later used: {kept}"
        return None

    def is_proven(self, name: str) -> bool:
        """Tell whether an arm is known to do the tasks as well as the baseline.

        The recommendation advises `use` only for such an arm, and a trial for any other winner.
        """
        if self.contrasts[name]["decision"] == "pass":
            return True
        # A pass elsewhere was against the whole history, and says nothing of another baseline.
        passed_elsewhere = self.arms[name]["policy"] in self.as_good
        baseline_is_whole_history = self.arms[self.baseline]["policy"] == "eager"
        if passed_elsewhere and baseline_is_whole_history:
            return True
        return self.is_harmless(name)

    def is_harmless(self, name: str) -> bool:
        """Tell whether an arm showed the model all that the baseline did, and nothing went wrong.

        Such an arm counts as proven without passing the quality gate.
        """
        arm = self.arms[name]
        rows = self.rows[name]
        if arm["hides"] is not False:  # None means that it is unknown.
            return False
        if any(row["failure"] or HUNG in row["flags"] for row in rows):
            return False
        # An arm without the preloaded code that the baseline got has shown the model less.
        baseline_preloads = any(row["preload"] for row in self.rows[self.baseline])
        if baseline_preloads and not any(row["preload"] for row in rows):
            return False
        if not self.is_live:
            return True
        # Text that is added can make a live agent give up early, or go wrong.
        stops_early = arm["calls"] < LEAST_SHARE_OF_CALLS * self.arms[self.baseline]["calls"]
        is_behind = (self.contrasts[name]["delta_quality_points"] or 0) < 0
        return not (stops_early or is_behind)

    @property
    def tied(self) -> list[str]:
        """The runners-up that clearly save too, and that the winner does not clearly beat.

        The recommendation names them, since the data cannot tell them from the winner.
        """
        if not self.winner:
            return []
        tied = []
        for name in self.eligible[1 : 1 + MOST_TIED]:
            if not self._is_clear(self.savings[name]):
                continue
            winners_lead = self._saving(self.winner, against=name)
            if not self._is_clear(winners_lead):
                tied.append(name)
        return tied

    def passed_over(self) -> Iterator[str]:
        """Yield why each arm lost that looks cheaper on fixed turns, the cheapest first.

        They look cheaper than the winner, or than the baseline if there is no winner.
        """
        chosen_saving = self._saving_on_fixed_turns(self.winner) if self.winner else 0
        for name in sorted(self.candidates, key=self._saving_on_fixed_turns, reverse=True):
            if self._saving_on_fixed_turns(name) > chosen_saving and name not in self.tied:
                yield self._why_passed_over(name)

    def _why_passed_over(self, name: str) -> str:
        """Return a sentence with an arm's saving on fixed turns, and the first rule it fails."""
        fixed_share = self._saving_on_fixed_turns(name)
        expected = self.savings[name]
        opening = f"{name} saves {fixed_share:.1%}"
        cost_name = figure(self.ranked_by).name

        if fixed_share < LEAST_SAVING:
            return f"{name} saves under {LEAST_SAVING:.0%} in {cost_name}, too little to matter."
        if flaw := self._flaw(name):
            if expected.share < 0:
                return (
                    f"{opening} if the agent takes the same steps, but {flaw}. With rereading, its "
                    f"{cost_name} is predicted to be {-expected.share:.1%} above {self.baseline}'s."
                )
            return f"{opening}, but {flaw}."

        # If nothing won although this arm's expected saving is clear, redone work is not why.
        redone_work_matters = fixed_share - expected.share >= LEAST_SAVING
        is_the_reason = self.winner or not self._is_clear(expected)
        if name in self.eligible and redone_work_matters and is_the_reason:
            return (
                f"{opening} if the agent takes the same steps, but {self._about_redone_work(name)}."
            )

        return f"{opening}, but {self.objection_to(name)}."

    def objection_to(self, name: str) -> str:
        """Return a clause on why an arm does not win, although it is expected to save."""
        expected = self.savings[name]
        if flaw := self._flaw(name):
            return flaw
        if name not in self.candidates:
            return "it is only there to compare with"
        if name not in self.eligible:  # It has no flaw, so the proven arms went before it.
            return "its quality is not yet decided"
        if self.winner and self._is_clear(expected):
            return f"{self.winner} saves more"
        if not expected.bounds and not self.is_exact:
            return "there are too few tasks or blocks to tell that from chance"
        is_beyond_chance = not expected.bounds or expected.bounds[0] > 0
        if is_beyond_chance and expected.share < LEAST_SAVING:
            return "that is too little to matter"
        units = "conversations" if self.summary["recordings"] else "tasks"
        return f"the {units} differ so much that it may be chance"

    def _about_redone_work(self, name: str) -> str:
        """Return a clause on what a live agent would redo under an arm, and what saving is left."""
        arm = self.arms[name]
        share = self.savings[name].share
        if arm["expected_extra_calls"]:
            more_calls = arm["expected_extra_calls"] / arm["calls"]
            work = f"rereading ({more_calls:.0%} more calls, and longer prompts after them)"
        else:
            work = "writing lost reasoning again"
        if share > 0:
            left = f"a saving of {share:.1%}"
            if not self.winner:
                left += ", which may be chance"
        else:
            left = f"a loss of {abs(share):.1%}"
        return f"{work} leaves {left}"

    def about_rival(self, winner: str) -> Iterator[str]:
        """Yield a sentence if an arm saves nearly as much, and forgets at most half as much.

        The winner is chosen by its saving, so this shows the reader a safer choice that costs
        little.
        """
        least_share = NEARLY_AS_MUCH * self.savings[winner].share
        close_arms = [name for name in self.eligible if self.savings[name].share >= least_share]
        rival = min(close_arms, key=self._share_forgotten, default=winner)
        rival_forgets = self._share_forgotten(rival)
        winner_forgets = self._share_forgotten(winner)
        if winner_forgets and rival_forgets <= winner_forgets / 2:
            yield (
                f"{rival} saves nearly as much, {self.savings[rival].share:.1%}, and forgets far "
                f"less: {rival_forgets:.0%} of the facts against {winner_forgets:.0%}."
            )

    def _share_forgotten(self, name: str) -> float:
        """Return the share of the facts later used that an arm forgets, or 0 if it is unknown."""
        kept = self.arms[name]["facts_kept"]
        return 0 if kept is None else float(1 - kept)

    def _saving_on_fixed_turns(self, name: str) -> float:
        """Return an arm's saving with no work redone, as a share, or 0 if it is unknown."""
        change = difference(self.contrasts[name], self.ranked_by)
        if not change.delta or not change.baseline:
            return 0
        return float(-change.delta / change.baseline)

    def _saving(self, name: str, against: str) -> Saving | None:
        """Return one arm's expected saving against another, on all the tasks that both did."""
        return saving_of(self._pairs(name, against), self.ranked_by)

    def _held_out_saving(self, names: list[str]) -> Saving | None:
        """Return what choosing the best of these arms saves on tasks left out of the choice."""
        if not names:
            return None
        pairs = {name: self._pairs(name, against=self.baseline) for name in names}
        return held_out(pairs, self.ranked_by, self.summary["intervals"])

    def _pairs(self, name: str, against: str) -> Pairs:
        """Return the attempts of two arms, matched task by task."""
        intervals = self.summary["intervals"]
        return pairs_of(
            self.rows[against], self.rows[name], self.ranked_by, self.is_live, intervals
        )

    def _is_clear(self, saving: Saving | None) -> bool:
        """Tell whether a saving is known, large enough to matter, and not due to chance."""
        return saving is not None and saving.is_clear(self.is_exact)
