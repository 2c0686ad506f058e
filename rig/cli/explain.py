"""Where and why the prefix broke, for a run, a trajectory or a request log."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, pairwise
from pathlib import Path
from statistics import median
from typing import Any

from rig.cache.layout import Layout
from rig.cli.recorded import make_job, study_of_run
from rig.core.errors import BadInput
from rig.core.grammar import counted
from rig.core.messages import Exchange
from rig.logs.requests import untangled
from rig.logs.trace import Trace
from rig.logs.workload import TraceWorkload
from rig.record.reader import Record
from rig.record.schema import MANIFEST, Attempt
from rig.record.trajectories import Trajectories
from rig.record.views import unpack
from rig.record.whole import read_record
from rig.report.summary import summarize
from rig.results.breaks import Explainer
from rig.settings.load import override
from rig.settings.study import Study
from rig.tokens.tokenizer import Tokenizer

SPIKE_TOKENS = 1024
SPIKE_FACTOR = 4
FROZEN_CALLS = 3


@dataclass
class _Explained:
    """What was found in one arm's attempts."""

    causes: Counter[str] = field(default_factory=Counter)
    totals: Counter[str] = field(default_factory=Counter)
    breaks: list[dict[str, Any]] = field(default_factory=list)
    lost: list[dict[str, Any]] = field(default_factory=list)

    def describe(self, name: str) -> dict[str, Any]:
        prompt = self.totals["prompt"]
        return {
            "name": name,
            "prompt_tokens": prompt,
            "uncached_tokens": self.totals["uncached"],
            "fixed_prefix_share": self.totals["fixed"] / prompt if prompt else None,
            "causes": [{"cause": cause, "tokens": n} for cause, n in self.causes.most_common()],
            "breaks": self.breaks,
            "lost_facts": self.lost,
        }


def explain_paths(
    paths: Sequence[str], policies: Sequence[str], settings: Mapping[str, Any]
) -> dict[str, Any]:
    """A run is explained as it was measured. Anything else is predicted first."""
    if len(paths) == 1 and Path(paths[0], MANIFEST).is_file() and not policies:
        return _explain_run(Path(paths[0]), settings) | {"provider_spikes": []}
    job = make_job(paths, policies, {"arms": ["eager"], **settings}, predicting=True)
    assert isinstance(job.workload, TraceWorkload)
    traces = job.workload.recordings.traces
    logs = (t for t in traces if t.requests and all(r.messages and r.usage for r in t.requests))
    spikes = [
        spike
        for trace in [*traces, *chain.from_iterable(map(untangled, logs))]
        for each in trace.conversations
        for spike in _spikes(each, f"{trace.id}, {each.name}" if each.parent else trace.id)
    ]
    exchanges: dict[str, Sequence[Exchange]] = {}
    record = job.in_memory(exchanges=exchanges)
    document = _explained(record, job.study, lambda attempt: exchanges[attempt.attempt_id], {})
    warnings = document["warnings"] + _about_frozen(spikes)
    return document | {"provider_spikes": spikes, "warnings": warnings}


def _explain_run(folder: Path, settings: Mapping[str, Any]) -> dict[str, Any]:
    record = read_record(folder)
    if not record.manifest.setup:
        raise BadInput(f"{folder} holds no attempt yet.")
    study, notes = (record.manifest.study, []) if "model" in settings else study_of_run(folder)
    trajectories = Trajectories(folder)

    def exchanges(attempt: Attempt) -> Iterable[Exchange]:
        if not attempt.trajectory:
            raise BadInput(f"{folder} was kept without its text, which explain needs.")
        return unpack(trajectories.of(attempt)["views"])

    document = _explained(record, override(study, settings, (), str(folder)), exchanges, settings)
    return document | {"notes": list(dict.fromkeys(document["notes"] + notes))}


def _explained(
    record: Record,
    study: Study,
    exchanges: Callable[[Attempt], Iterable[Exchange]],
    settings: Mapping[str, Any],
) -> dict[str, Any]:
    assert record.manifest.setup
    summary, tokenizer = summarize(record), Tokenizer(study)
    block_size = settings.get("engine.block_size") or record.manifest.setup.conditions.get(
        "block_size"
    )
    layout = Layout(block_size or 1)
    if stored := record.manifest.setup.details.get("layout"):
        layout = Layout.from_stored(stored)
    in_table = [a for a in record.attempts if a.valid and a.load == record.manifest.loads[0]]
    arms = {arm.name: _Explained() for arm in record.manifest.arms}
    uncached = {arm.name for arm in record.manifest.arms if arm.uncached}
    task, order = None, [task.id for task in record.manifest.tasks]
    for attempt in sorted(in_table, key=lambda attempt: order.index(attempt.task)):
        if attempt.task != task:
            tokenizer.forget()
        arm, task = arms[attempt.arm], attempt.task
        rules = replace(layout, caching=False) if attempt.arm in uncached else layout
        explainer = Explainer(tokenizer, rules, live=attempt.source == "measured")
        for sent, call in zip(exchanges(attempt), record.calls[attempt.attempt_id], strict=True):
            found = explainer.explain(sent, call)
            arm.breaks += [{"task": attempt.task, "call": call.call} | each for each in found]
        arm.causes += explainer.causes
        arm.totals += explainer.totals
        arm.lost += [{"task": attempt.task} | fact for fact in attempt.lost_facts]
    unlike = sum(arm.totals["unlike"] for arm in arms.values())
    warnings = summary["warnings"]
    if unlike:
        warnings.append(
            f"In {counted(unlike, 'calls')} the engine counted another prompt length than this "
            "tokenizer and template give. U is the engine's, but its split into causes is "
            "approximate."
        )
    return {
        "source": summary["source"],
        "arms": [arm.describe(name) for name, arm in arms.items()],
        "notes": summary["notes"],
        "warnings": warnings,
    }


def _spikes(trace: Trace, task: str) -> list[dict[str, Any]]:
    """Calls for which the provider did not have cached what the call before had sent."""
    calls = [
        (number, turn.usage.prompt_tokens, turn.usage.prompt_tokens - turn.usage.cached_tokens)
        for number, turn in enumerate(trace.turns, 1)
        if turn.usage and turn.usage.cached_tokens is not None
    ]
    if len(calls) < 2:
        return []
    usual = median(uncached for _, _, uncached in calls[1:])
    spikes, stuck = [], 0
    for (_, before, uncached_before), (number, prompt, uncached) in pairwise(calls):
        growth = max(prompt - before, 0)  # new text is no spike, however much of it there is
        stuck = stuck + 1 if growth and prompt - uncached == before - uncached_before else 0
        frozen = stuck >= FROZEN_CALLS
        if uncached - growth >= SPIKE_TOKENS and (
            frozen or uncached >= SPIKE_FACTOR * usual or uncached > prompt / 2
        ):
            found = {"call": number, "uncached_tokens": uncached, "growth": growth}
            spikes.append({"task": task, **found, "frozen": frozen})
    return spikes


def _about_frozen(spikes: list[dict[str, Any]]) -> list[str]:
    frozen = [spike for spike in spikes if spike["frozen"]]
    again = sum(spike["uncached_tokens"] - spike["growth"] for spike in frozen)
    warning = (
        f"In {counted(len(frozen), 'calls')} the provider's cached count stood still while the "
        f"prompt grew, so {again:,} tokens were paid for again. The client, or a proxy, may not "
        "move its cache breakpoint, or may change something early in the prompt at every call."
    )
    return [warning] * bool(frozen)
