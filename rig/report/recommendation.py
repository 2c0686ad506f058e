"""The answer: which arm to use or to try, what that is worth, and what would change it."""

import re
import shlex
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from rig.core.grammar import counted, listed
from rig.record.reader import Record
from rig.report.sentences import about_break_even, about_gate
from rig.report.table import LOADS, cell
from rig.results.choice import LEAST_SAVING, Saving, held_out, pairs_of, saving_of
from rig.results.document import Arm, Point, Recommendation, Summary, difference
from rig.results.figures import Compared, figure
from rig.results.rows import Row
from rig.settings.study import Load
from rig.wire.providers import UPSTREAMS, rules_of

FIGURE_NAMES = {
    "cost": "the bill",
    "net_energy_j": "GPU energy above idle",
    "wall_s": "wall time",
    "uncached_tokens": "prefill",
}
LEAST_FACTS_KEPT = 0.5
NEAR = 2 / 3  # of the winner's saving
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
Rows = Mapping[str, list[Row]]


def advice_of(
    arm: str | None, by: Compared, advice: str | None, answer: list[str], **more: Any
) -> Recommendation:
    found: Any = {"saving": None, "saving_ci": None, "saving_range": None, "tied": []}
    found |= {"arm": arm, "by": by, "advice": advice, "doubts": [], "next": None} | more
    command = [f"Next: {found['next']}"] * bool(found["next"])
    found |= {"answer": " ".join(answer), "sentence": " ".join(answer + found["doubts"] + command)}
    return found  # type: ignore[no-any-return]


@dataclass
class _Contest:
    """The arms at one load."""

    summary: Summary
    point: Point
    rows: Rows
    did_worse: list[str]

    def __post_init__(self) -> None:
        summary, self.base, self.by = (
            self.summary,
            self.summary["baseline"],
            self.summary["ranked_by"],
        )
        self.arms = {arm["name"]: arm for arm in summary["arms"]}
        self.changes = {each["name"]: each for each in self.point["contrasts"]}
        self.live = summary["source"] == "measured"
        counts = not self.live and self.by in ("cost", "uncached_tokens")
        self.exact = counts or summary["source"] == "predicted"
        known = {name: self._against(self.base, name) for name in self.changes}
        self.savings = {name: saving for name, saving in known.items() if saving}
        # The baseline under another name can win only by chance, and hindsight cannot be adopted.
        twins = {each["name"] for each in summary["noise_floor"] if each["baseline"] == self.base}
        self.order = [
            name
            for name in sorted(self.savings, key=lambda name: -self.savings[name].share)
            if name not in twins and not self.arms[name]["policy"].startswith("hindsight")
        ]
        self.fit = [name for name in self.order if not self._flaw(name)]
        pairs = {name: self._pairs(self.base, name) for name in self.fit}
        self.saving = held_out(pairs, self.by, summary["intervals"]) if pairs else None
        self.winner = self.fit[0] if self.saving and self.saving.is_clear(self.exact) else None

    def _pairs(self, base: str, name: str) -> Any:
        return pairs_of(
            self.rows[base], self.rows[name], self.by, self.live, self.summary["intervals"]
        )

    def _against(self, base: str, name: str) -> Saving | None:
        return saving_of(self._pairs(base, name), self.by)

    def _flaw(self, name: str) -> str | None:
        """Why it cannot win, whatever it saves."""
        arm, change = self.arms[name], self.changes[name]
        if (quality := change["delta_quality_points_ci"]) and quality[1] < 0:
            return f"does worse on the tasks, by {-change['delta_quality_points']:.1f} points"
        if arm["policy"] in self.did_worse:
            return "did worse in your live run"
        if arm["rank"] is None:
            return "did less work than the others"
        if arm["facts_kept"] is not None and arm["facts_kept"] < LEAST_FACTS_KEPT:
            kept = cell(figure("facts_kept"), arm)
            return f"keeps just {kept} of the facts that the agent later used"
        return None

    def passed_over(self) -> Iterator[str]:
        """The arms that look cheaper than the choice on fixed turns, the cheapest first."""

        def fixed(name: str) -> float:
            delta, _, base = difference(self.changes[name], self.by)
            return float(-delta / base) if delta and base else 0

        least = fixed(self.winner) if self.winner else 0
        for name in sorted(self.order, key=fixed, reverse=True):
            if fixed(name) > least and name not in self.tied:
                yield self._why_not(name, fixed(name))

    def _why_not(self, name: str, fixed: float) -> str:
        saving, arm = self.savings[name], self.arms[name]
        if why := self._flaw(name):
            return f"{name} saves {fixed:.1%}, but {why}."
        if fixed - saving.share >= LEAST_SAVING and (
            self.winner or not saving.is_clear(self.exact)
        ):
            chance = ", which may be chance" * (saving.share > 0 and not self.winner)
            more = f"{arm['expected_extra_calls'] / arm['calls']:.0%} more calls"
            left = (
                f"a {'saving' if saving.share > 0 else 'loss'} of {abs(saving.share):.1%}{chance}"
            )
            work = more if arm["expected_extra_calls"] else "reasoning to write again"
            return f"{name} saves {fixed:.1%} on fixed turns, but expect {work}, and so {left}."
        why = "that may be chance"
        if not saving.bounds and not self.exact:
            why = "there are too few tasks or blocks to tell that from chance"
        elif saving.share < LEAST_SAVING and (not saving.bounds or saving.bounds[0] > 0):
            why = "that is too little to matter"
        return f"{name} saves {fixed:.1%}, but {why}."

    @property
    def tied(self) -> list[str]:
        """The next arms that save too, and that the winner does not clearly beat."""
        return [
            name
            for name in self.fit[1:6]
            if self.winner
            and self.savings[name].is_clear(self.exact)
            and not ((lead := self._against(name, self.winner)) and lead.is_clear(self.exact))
        ]

    def rival(self, winner: str) -> Iterator[str]:
        """One that saves nearly as much, and forgets at most half as much."""

        def forgets(name: str) -> float:
            kept = self.arms[name]["facts_kept"]
            return 0 if kept is None else float(1 - kept)

        near = [n for n in self.fit if self.savings[n].share >= NEAR * self.savings[winner].share]
        name = min(near, key=forgets, default=winner)
        if forgets(winner) and forgets(name) <= forgets(winner) / 2:
            yield (
                f"{name} saves nearly as much, {self.savings[name].share:.1%}, and forgets far "
                f"less: {forgets(name):.0%} of the facts against {forgets(winner):.0%}."
            )


def recommend(summary: Summary, record: Record, loads: Mapping[Load, Rows]) -> Recommendation:
    by, base = summary["ranked_by"], summary["baseline"]
    worse = record.manifest.study.get("did_worse", [])
    points: list[Point] = summary["sweep"]["points"] if summary["sweep"] else [summary]
    every = [
        _Contest(summary, p, loads[Load(p["rho"], p["concurrency"], p["blocks"])], worse)
        for p in points
    ]
    if not any(each.savings for each in every):
        lack = "no two arms have finished the same task with known counts"
        lack = "there is one arm" if len(summary["arms"]) == 1 else lack
        command = None if summary["arms"][1:] else "rig predict PATH --policy thrifty"
        return advice_of(None, by, None, [f"There is nothing to recommend: {lack}."], next=command)
    wins = Counter(each.winner for each in every if each.winner)
    winner = max(wins, key=wins.__getitem__, default=None)
    contest = [each for each in every if each.winner == winner][-1]
    saving, doubts = contest.saving, list(contest.passed_over())
    doubts[2:] = [f"The ranking has {counted(len(doubts) - 2, 'more such arms')}."] * bool(
        doubts[2:]
    )
    found: dict[str, Any] = {"tied": contest.tied}
    if saving:
        found |= {"saving": saving.share, "saving_ci": saving.bounds, "saving_range": saving.range}
    if winner and saving:
        arm = contest.arms[winner]
        tried = winner in record.manifest.live_calls and saving.range[0] > 0
        proven = contest.live or tried or arm["hides"] is False
        advice = "use" if proven else "trial"
        lead = f"Use {winner}" if proven else f"{winner} is worth a trial"
        worth = (
            _over_sweep(summary, every, winner) if every[1:] else _worth(summary, contest, saving)
        )
        answer = f"{lead}: {worth}"
        doubts = [*_about_winner(contest, winner, saving), *doubts]
        found["next"] = None if proven else _trial(summary, base, arm["policy"], contest.arms)
    else:
        advice, where = "keep", ", at any of the loads" * bool(every[1:])
        answer = f"Keep {base}: no policy clearly beats it on {FIGURE_NAMES[by]}{where}."
        if nearest := next(iter(contest.fit or contest.order), None):
            doubts += about_break_even(contest.changes[nearest], by, base)
    if contest.live and not winner:  # quality is what the night was for
        judged = (each for each in summary["contrasts"] if each["gate"])
        doubts[:0] = [f"{each['name']}: {about_gate(each, True)}" for each in judged]
    if by == "uncached_tokens":
        doubts.append(
            "Prefill leaves out the cost of reading cached tokens: for the bill give --prices, "
            "and for seconds and joules --card."
        )
    return advice_of(
        winner or base, by, advice, [answer, _scope(summary, record)], doubts=doubts, **found
    )


def _worth(summary: Summary, contest: _Contest, saving: Saving) -> str:
    by, doubt = contest.by, "with too little data for an interval"
    if saving.bounds:
        doubt = "95% interval {:.1%} to {:.1%}".format(*saving.bounds)
    shown, attempts = figure(by, summary["prices"]), contest.arms[contest.base]["attempts"]
    amount = f"{shown.amount(saving.amount)} an attempt"
    if summary["recordings"]:
        amount = f"{shown.amount(saving.amount * attempts)} in all"
    verb = "saves" if saving.range[0] == saving.range[1] else "should save"
    return (
        f"it {verb} {saving.share:.1%} of {FIGURE_NAMES[by]} against {contest.base} ({doubt}), "
        f"which is {amount}."
    )


def _over_sweep(summary: Summary, every: list[_Contest], winner: str) -> str:
    assert summary["sweep"]
    over, won, rest = summary["sweep"]["over"], [], dict[str, list[str]]()
    for each in every:
        load = each.point[over]
        label = "no limit" if load is None else LOADS[over].format(load)
        if each.winner == winner and each.saving:
            won.append((label, each.saving.share))
        else:
            rest.setdefault(
                f"{each.winner} is better" if each.winner else f"keep {each.base}", []
            ).append(label)
    labels, shares = zip(*won, strict=True)
    span = " to ".join(dict.fromkeys(f"{share:.0%}" for share in (min(shares), max(shares))))
    others = "".join(f"; at {listed(loads)}, {words}" for words, loads in rest.items())
    return (
        f"it should save {span} of {FIGURE_NAMES[summary['ranked_by']]} against "
        f"{summary['baseline']} at {len(won)} of {len(every)} loads ({listed(labels)}){others}."
    )


def _about_winner(contest: _Contest, name: str, saving: Saving) -> Iterator[str]:
    arm, change = contest.arms[name], contest.changes[name]
    if tied := contest.tied:
        yield f"It ties with {listed(tied)}."
    if (
        not contest.live
        and (gone := change["break_even_extra_calls"])
        and arm["hides"] is not False
    ):
        least, most = (calls / arm["calls"] for calls in arm["expected_extra_calls_range"])
        expect = f"Expect {arm['expected_extra_calls'] / arm['calls']:.0%} more calls"
        expect += f" ({least:.0%} to {most:.0%})" * (least < most)
        yield f"{expect}, to read again what is hidden. At {gone:.0%}, the saving is gone."
    yield from about_break_even(change, contest.by, contest.base)
    yield from contest.rival(name)
    quality = about_gate(change, contest.live)
    if arm["facts_kept"] is not None:
        lost = round(arm["used_facts"] * (1 - arm["facts_kept"]))
        facts = f"{counted(arm['used_facts'], 'facts')} that the agent read and later used"
        yield f"It forgets {f'{lost:,}' if lost else 'none'} of the {facts}. {quality}"
    elif arm["refetches"] is not None:
        theirs = contest.arms[contest.base]["refetches"]
        again = f"{arm['refetches']:.1f} times an attempt, against {theirs:.1f}"
        yield f"It fetched again what it had dropped {again}. {quality}"
    else:
        yield f"The agent used no fact that it had read, so what this forgets is unknown. {quality}"
    if abs(saving.share - contest.savings[name].share) > 1e-9:
        yield (
            f"As the best of {len(contest.fit)} arms it seems to save "
            f"{contest.savings[name].share:.1%}. The figure above is from tasks left out of the "
            "choice."
        )


def _trial(summary: Summary, base: str, policy: str, arms: Mapping[str, Arm]) -> str:
    both = " ".join(f"--policy {shlex.quote(each)}" for each in (arms[base]["policy"], policy))
    if summary["source"] == "scripted":
        return f"rig run quality {both}"
    provider = rules_of(summary["model"].partition(" and ")[0]).provider
    url = UPSTREAMS.get(provider or "", "URL") if summary["own_provider"] else "URL"
    return f"rig proxy --upstream {url} {both}"


def _scope(summary: Summary, record: Record) -> str:
    if summary["own_provider"]:
        logs = counted(summary["arms"][0]["attempts"], "conversations")
        return f"This is predicted from the provider's own counts for {logs} of your agent."
    card = f", with seconds and joules estimated for {summary['estimated_for']}"
    card *= bool(summary["estimated_for"])
    return f"This is {SOURCES[summary['source']]}, for {_load(summary, record)}{card}."


def _load(summary: Summary, record: Record) -> str:
    setup, swept = record.manifest.setup, summary["sweep"] and summary["sweep"]["over"]
    layout: dict[str, Any] = setup.details.get("layout", {}) if setup else {}
    kind = CACHE_KINDS.get(frozenset(layout.get("groups", ())), "a hybrid")
    if hosted := layout.get("hosted"):
        cache = f"a provider's cache that expires after {hosted['expiry_s']:g} s"
    elif layout.get("caching") is False:
        cache = "no prefix cache"
    elif swept == "blocks":
        cache = f"{kind} cache"
    elif blocks := summary["blocks"] or layout.get("blocks"):
        size = counted(layout.get("block_size", 16), "tokens")
        cache = f"{kind} cache of {blocks:,} blocks of {size}"
    elif summary["source"] == "predicted":
        cache = f"{kind} cache that never fills"
    else:
        cache = "the engine's own cache"
    if summary["rho"] < 1 and swept != "rho":
        cache += f", which a call keeps with a chance of {summary['rho']:g}"
    agents = (
        f"{summary['concurrency']} agents at once" if summary["concurrency"] > 1 else "one agent"
    )
    return cache if swept == "concurrency" else f"{agents} and {cache}"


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
                f"{FIGURE_NAMES[by]} on fixed turns."
            )
