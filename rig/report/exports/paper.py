"""Writes what a paper needs: a table of differences with intervals, LaTeX, and the methods.

The source "measured" means a live model. Scripted and replayed runs are measured too, but their
turns are fixed, so they show nothing of quality. In the *fast design*, many attempts run at once,
and arms share a task's calls until their prompts differ.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial

from rig.core.grammar import counted, listed
from rig.record.profile import Profile
from rig.record.reader import Record
from rig.record.schema import ArmEntry
from rig.report.answer.trial import about_not_compared
from rig.report.glossary import describe_policy
from rig.report.notes.wording import WARNINGS
from rig.report.tables.text import (
    has_model_time_only,
    load_label,
    outcome,
    rho_text,
    tasks_behind,
    with_rereading,
)
from rig.results.document import Bounds, Contrast, Number, Summary, difference
from rig.results.figures import UNKNOWN, Compared, figure
from rig.results.quality import MIN_LOST_TASKS
from rig.settings.speculation import speculation_in
from rig.settings.study import HostedSettings, Study

DIFFERENCES: list[Compared] = ["prompt_tokens", "uncached_tokens", "cost", "wall_s", "net_energy_j"]
TURNS = {
    "measured": "The model's replies were live, and the token counts are the server's own",
    "scripted": "The replies were scripted, so the results say nothing of quality",
    "replayed": "Recorded turns were replayed on the engine, so the results say nothing of quality",
    "predicted": (
        "The figures are predicted from recorded turns by a model of the cache, and not measured"
    ),
}
FROM_LOGS = (
    "The counts for the unedited history {basis} those that the provider logged. A policy's "
    "figures add a modelled difference to them, with the agent's steps held the same"
)
TRIAL_MEANS = (
    "Changes and costs are means for a conversation, with its sub-agents. A change leaves out any "
    "difference from before a policy acted, and so may not be the ratio of the mean costs."
)
MEANINGS = {
    r"\d\*": "A star marks an arm that no other beats on both its cost and its peak prompt.",
    "ρ": "ρ is the share of cache hits that survive other traffic.",
    r"ρ\*": "At ρ*, an arm and the baseline compute as many prompt tokens.",
    "Repeats": "Repeats are tool calls that the agent had made before.",
    "points": "A point of quality is a percentage point of the mean grade.",
}
"""By the pattern that finds the term in a table."""
STAND_IN_TOKENIZER = ("no_model_given", "tokenizer_not_of_run", "tokenizer_missing")
TOLD_AS_THEY_ARE = ("arm_dropped", "hits_modelled", "counts_estimated", "output_estimated")
SWEPT = {"rho": "ρ", "concurrency": "the number of agents at once", "blocks": "the cache's size"}
REVISION_CHARS = 12
"""How much of a model revision's hash is quoted."""


def difference_rows(summary: Summary) -> list[list[str]]:
    """Return the table of each arm less the baseline, for an attempt, with 95% intervals.

    The first row has the headings. A column in which nothing is known is left out.
    """
    columns = {
        heading: cells
        for heading, cells in _difference_columns(summary).items()
        if any(cell != UNKNOWN for cell in cells)
    }
    rows = [[f"Against {summary['baseline']}", "Pairs", *columns]]
    for index, contrast in enumerate(summary["contrasts"]):
        its_cells = [cells[index] for cells in columns.values()]
        rows.append([contrast["name"], str(contrast["pairs"]), *its_cells])
    return rows


def _difference_columns(summary: Summary) -> dict[str, list[str]]:
    """Return each column by its heading, with a cell for each contrast."""
    contrasts = summary["contrasts"]
    columns = {}
    if any(0 < contrast["timed_pairs"] < contrast["pairs"] for contrast in contrasts):
        columns["Timed pairs"] = [str(contrast["timed_pairs"]) for contrast in contrasts]
    for key in [*DIFFERENCES, *with_rereading(summary)]:
        shown = figure(key, summary["prices"])
        heading = f"Δ {shown.name}, {shown.unit}" if shown.unit else f"Δ {shown.name}"
        signed = partial(shown.number, sign="+")
        differences = [difference(contrast, key) for contrast in contrasts]
        columns[heading] = [
            _with_interval(delta, bounds, signed) for delta, bounds, _ in differences
        ]
    columns["Δ quality, points"] = [
        _with_interval(
            contrast["delta_quality_points"], contrast["delta_quality_points_ci"], "{:+.1f}".format
        )
        for contrast in contrasts
    ]
    columns["Quality"] = [outcome(summary, contrast["name"]) or UNKNOWN for contrast in contrasts]
    columns["ρ*"] = [
        _with_interval(contrast["rho_star"], contrast["rho_star_ci"], rho_text)
        for contrast in contrasts
    ]
    return columns


def _with_interval(value: Number, bounds: Bounds, as_text: Callable[[float], str]) -> str:
    """Return a cell such as "+3 (+1 to +5)", or only the value if it has no interval."""
    if value is None:
        return UNKNOWN
    if not bounds:
        return as_text(value)
    low, high = bounds
    return f"{as_text(value)} ({as_text(low)} to {as_text(high)})"


def caption(summary: Summary, record: Record, is_trial_table: bool = False) -> str:
    """Return the caption of every table and figure. It says all that is needed to read it alone."""
    sentences = [
        f"{summary['model']} on {summary['engine']}. Source: {summary['source']}.",
        f"{_how_made(summary)}.",
        f"Baseline: {summary['baseline']}.",
        TRIAL_MEANS if is_trial_table else _about_means(summary),
        *_loads(summary),
        *_intervals(summary),
        *_limits(summary, record),
    ]
    if summary["arms_shared_a_cache"]:
        sentences.append(WARNINGS["arms_shared_a_cache"])
    return " ".join(sentences)


def legend(rows: list[list[str]]) -> Iterator[str]:
    """Yield the meaning of each mark and term of the rig's own that a table uses."""
    cells = " | ".join(cell for row in rows for cell in row)
    for pattern, meaning in MEANINGS.items():
        if re.search(pattern, cells):
            yield meaning


def _how_made(summary: Summary) -> str:
    if summary["own_provider"]:
        return FROM_LOGS.format(basis="are" if summary["as_it_ran"] else "are modelled on")
    return TURNS[summary["source"]]


def _about_means(summary: Summary) -> str:
    if summary["proxied"]:
        return (
            f"Figures are means over {summary['valid_attempts']:,} attempts, each of which is a "
            "conversation, a sub-agent's, or a lone request, as for a title."
        )
    return f"Figures are means for an attempt, {tasks_behind(summary)}."


def _loads(summary: Summary) -> Iterator[str]:
    """Say at which load the figures hold, and at which others a sweep ran."""
    sweep = summary["sweep"]
    if sweep:
        over = sweep["over"]
        labels = [load_label(over, point[over]) for point in sweep["points"]]
        yield (
            f"Every attempt was made at each value of {SWEPT[over]} ({'; '.join(labels)}). A "
            f"figure that names no value is for {load_label(over, summary[over])}."
        )
    swept = sweep["over"] if sweep else None
    if swept != "concurrency" and summary["concurrency"] > 1:
        yield f"{summary['concurrency']} attempts ran at once."
    if swept != "blocks" and summary["blocks"]:
        yield f"The cache had {summary['blocks']:,} blocks."
    if swept == "rho":
        yield "ρ was set, as the chance that a call kept its cache."
    elif summary["rho"] < 1:
        yield f"Each call kept its cache with a chance of {summary['rho']:g}."


def _intervals(summary: Summary) -> Iterator[str]:
    """Say which kind of interval each figure has."""
    contrasts = summary["contrasts"]
    if with_bounds := [each for each in contrasts if difference(each, "prompt_tokens").bounds]:
        yield (
            f"Arms were compared on complete pairs, with 95% {summary['intervals']} intervals "
            f"{_clusters(with_bounds)}."
        )
    elif contrasts:
        yield "There are too few tasks for intervals."
    if any(each["graded_pairs"] and each["gate_at_any_look"] for each in contrasts):
        yield "The bounds on quality are a 95% confidence sequence, which holds at every look."
    graded = [each for each in contrasts if each["graded_pairs"]]
    if graded and summary["source"] == "measured":
        yield from _about_gate(graded[0])
    if summary["trial"]:
        yield "Policies were assigned at random, and intervals are 95% confidence sequences."
        yield from about_not_compared(summary["trial"], summary["baseline"])


def _clusters(contrasts: list[Contrast]) -> str:
    """Say over which clusters the intervals are, and for which arms if those differ."""
    names_by_clusters = defaultdict(list)
    for each in contrasts:
        clusters = f"over {counted(each['clusters'], 'clusters')}, by {each['clustered_by']}"
        names_by_clusters[clusters].append(each["name"])
    if len(names_by_clusters) == 1:
        return next(iter(names_by_clusters))
    return "; ".join(f"{text}, for {listed(names)}" for text, names in names_by_clusters.items())


def _about_gate(contrast: Contrast) -> Iterator[str]:
    """Say by which rule an arm's quality was judged."""
    yield (
        "An arm counts as no worse if its lower bound on quality is within "
        f"{contrast['gate_points']:g} points of the baseline."
    )
    if not contrast["gate_at_any_look"]:
        yield f"To count as worse, it must also have done worse on {MIN_LOST_TASKS} tasks."


def _limits(summary: Summary, record: Record) -> Iterator[str]:
    """Say what was capped, modelled or stood in for, without which a figure would mislead."""
    if not record.manifest.proxied:
        study = Study.model_validate(record.manifest.study)
        cap = study.agent.max_calls
        if summary["source"] == "measured" or any(each.calls >= cap for each in record.attempts):
            yield f"An attempt had at most {counted(cap, 'calls')}."
        if speculation := speculation_in(study.engine.args):
            drafts = counted(speculation.drafts, "drafted tokens")
            yield f"Decoding was speculative, by {speculation.method} with {drafts}."
    if with_rereading(summary):
        yield (
            "Only figures that say so are with rereading: they add the calls that a live agent is "
            "predicted to make, to recover hidden text. The ranking goes by those."
        )
    if summary["profile"] and summary["source"] == "predicted":
        yield _about_profile(Profile(**summary["profile"]))
    if has_model_time_only(summary):
        yield "Wall time is that of the model's calls, without the agent's commands."
    for caveat in summary["caveats"]:
        if caveat["kind"] in STAND_IN_TOKENIZER:
            stand_in = caveat["facts"].get("stand_in") or caveat["facts"]["model"]
            yield f"Tokens were counted with the tokenizer of {stand_in}, as a stand-in."
        elif caveat["kind"] in TOLD_AS_THEY_ARE:
            yield caveat["text"]


def _about_profile(profile: Profile) -> str:
    """Say where predicted seconds and joules come from, and how far off they may be."""
    included = "The intervals of seconds and joules include that error."
    if not profile.roofline:
        return (
            "Seconds and joules are predicted from a calibration, with a margin of "
            f"{profile.margin('model_s'):.0%} in time. {included}"
        )
    margin = profile.margin("model_s")
    prefill, decoding = profile.part_margins("model_s") or (margin, margin)
    return (
        f"Seconds and joules are estimated for the {profile.roofline.card} from its data sheet, "
        f"with margins of {prefill:.0%} for prefill and {decoding:.0%} for decoding. {included}"
    )


def methods(summary: Summary, record: Record) -> str:
    """Return a paragraph of methods, in which every statement comes from the record.

    It is exported beside the tables, for an author to take into a paper.
    """
    return " ".join(_statements(summary, record))


def _statements(summary: Summary, record: Record) -> Iterator[str]:
    """Yield the sentences of the methods paragraph, in order.

    A proxy or a log records someone else's calls, so the rig has no protocol to describe for them.
    """
    yield _overview(summary, record)
    yield from _policies(record)
    if not record.manifest.kind.has_providers_counts:
        yield from _protocol(summary, record)
    yield from _loads(summary)
    yield from _energy(summary, record)
    yield from _prices(summary)
    yield from _intervals(summary)
    yield from _limits(summary, record)
    yield from _invalid_attempts(summary)
    for warning in summary["warnings"]:
        yield f"A warning of the rig: {warning}"


def _overview(summary: Summary, record: Record) -> str:
    """Say what was run on what, how much of it, and where the turns came from."""
    manifest = record.manifest
    rig = "prefix-rig"
    model = summary["model"]
    if setup := manifest.setup:
        if version := setup.details.get("packages", {}).get("prefix-rig"):
            rig += f" {version}"
        if revision := setup.conditions.get("model_revision"):
            model = f"{model} (revision {str(revision)[:REVISION_CHARS]})"
    tasks = {attempt.task for attempt in record.attempts if attempt.valid}
    work = f"{counted(summary['valid_attempts'], 'attempts')} at {counted(len(tasks), 'tasks')}"
    means = _about_means(summary)
    if trial := summary["trial"]:
        work = counted(sum(arm["conversations"] for arm in trial["arms"]), "conversations")
        means = TRIAL_MEANS
    return (
        f"We used {rig} with {model} on {summary['engine']}, for {work} under "
        f"{counted(len(manifest.arms), 'arms')}, with {summary['baseline']} as the baseline. "
        f"{_how_made(summary)}. {means}"
    )


def _policies(record: Record) -> Iterator[str]:
    """Describe each kind of policy once, by the first arm that has it."""
    first_arm_by_kind: dict[str, ArmEntry] = {}
    for arm in record.manifest.arms:
        # The kind is what comes before the settings, such as "mask" in "mask-5".
        kind = re.split(r"[:-](?=\d|\w+=)", arm.policy)[0]
        first_arm_by_kind.setdefault(kind, arm)
    for arm in first_arm_by_kind.values():
        # The glossary speaks to the user, and a paper speaks in its authors' voice.
        name = arm.name.removeprefix(f"{arm.agent}/")
        yield f"{name}: {describe_policy(arm.policy)}".replace("of your own", "of our own")


def _energy(summary: Summary, record: Record) -> Iterator[str]:
    """Say how the joules were measured, if they were."""
    manifest = record.manifest
    cards = manifest.setup.conditions.get("gpus") if manifest.setup else None
    if cards and not summary["estimated_for"] and any(arm["energy_j"] for arm in summary["arms"]):
        names = ", ".join(card["name"] if manifest.proxied else card for card in cards)
        yield (
            f"Energy was read through NVML on {names}, and idle power was measured and subtracted."
        )


def _prices(summary: Summary) -> Iterator[str]:
    """Say which prices the costs rest on, if any."""
    prices = summary["prices"]
    if not prices:
        return
    if prices.get("listed"):
        yield "Each call has its model's list price on its date."
        return
    rates = [
        f"{key.replace('_', ' ')} {prices[key]:g}"
        for key in ("uncached", "cache_read", "cache_write", "output")
        if prices[key] is not None
    ]
    unit = figure("cost", prices).unit
    tokens = counted(prices["per_tokens"], "tokens")
    yield f"The prices of {tokens}, in {unit}, were: {', '.join(rates)}."


def _invalid_attempts(summary: Summary) -> Iterator[str]:
    if summary["invalid"] and summary["proxied"]:
        calls = counted(len(summary["invalid"]), "calls")
        yield f"No total counts the {calls} that failed, or for which the server gave no counts."
    elif summary["invalid"]:
        yield (
            f"Faults made {counted(len(summary['invalid']), 'further attempts')} invalid, which no "
            "figure counts."
        )


def _agent_with_version(arm: ArmEntry) -> str:
    return f"{arm.agent} ({arm.agent_version})" if arm.agent_version else arm.agent


def _about_hosted(hosted: HostedSettings) -> str:
    """Say by which rules a provider's cache was modelled."""
    places = f"every {counted(hosted.step_tokens, 'tokens')}"
    if hosted.breakpoints:
        places = f"at {counted(len(hosted.breakpoints), 'breakpoints')}"
    return (
        f"The modelled cache stored a prompt of at least {hosted.min_tokens:,} tokens {places}, "
        f"and kept it for {hosted.expiry_s:,g} s."
    )


def _protocol(summary: Summary, record: Record) -> Iterator[str]:
    """Say how the agent was set up, and how its attempts shared the engine and its cache."""
    manifest = record.manifest
    study = Study.model_validate(manifest.study)
    agent = study.agent
    if summary["source"] == "measured":
        names = list(dict.fromkeys(map(_agent_with_version, manifest.arms)))
        subject = "The agent was" if len(names) == 1 else "The agents were"
        yield (
            f"{subject} {listed(names)}, at temperature {agent.temperature:g}, with at most "
            f"{agent.max_seconds:,} s an attempt."
        )
    if summary["agents"]:
        yield (
            "Agents had no network, an attempt's requests were served one at a time, and an "
            "attempt that reached a cap counted as not resolved."
        )
    agents = summary["concurrency"]
    shared = study.protocol.shares_cache(agents)
    if manifest.is_fast:
        if not summary["agents"]:
            yield "Arms shared a task's calls until their prompts differed."
        yield "A sequential test by betting judged their quality."
        for caveat in summary["caveats"]:
            if caveat["kind"] in ("replayed_sample", "no_replays"):
                yield caveat["text"]
        return
    if all(load.concurrency == 1 for load in manifest.loads):
        yield "One attempt ran at a time."
    starts_cold = "block of one arm" if shared else "attempt"
    yield f"Each {starts_cold} started with a cold prefix cache."
    block_size = manifest.setup.conditions.get("block_size") if manifest.setup else None
    if study.engine.hosted:
        yield _about_hosted(study.engine.hosted)
    elif block_size:
        yield f"The cache's blocks held {counted(block_size, 'tokens')}."
