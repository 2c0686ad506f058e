"""Where and why the prefix broke, for a run, a trajectory or a request log."""

import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, pairwise
from pathlib import Path
from statistics import median
from typing import Any

from rig.api.recorded import make_job, study_of_run
from rig.cache.layout import Layout
from rig.calls.breaks import Explainer
from rig.core.errors import BadInput
from rig.core.grammar import singular
from rig.record.reader import read_record
from rig.record.schema import MANIFEST
from rig.record.trajectories import Trajectories
from rig.record.views import unpack
from rig.stats.summary import summarize
from rig.study.load import override
from rig.tokens.tokenizer import Tokenizer
from rig.workloads.trace_workload import TraceWorkload
from rig.workloads.traces.requests import untangled
from rig.workloads.traces.trace import Trace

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
    with tempfile.TemporaryDirectory() as folder:
        job.fill(Path(folder))
        document = _explain_run(Path(folder), {})
    warnings = document["warnings"] + _about_frozen(spikes)
    return document | {"provider_spikes": spikes, "warnings": warnings}


def _explain_run(folder: Path, settings: Mapping[str, Any]) -> dict[str, Any]:
    record = read_record(folder)
    if not record.manifest.setup:
        raise BadInput(f"{folder} holds no attempt yet.")
    summary = summarize(record)
    study, notes = (record.manifest.study, []) if "model" in settings else study_of_run(folder)
    tokenizer = Tokenizer(override(study, settings, (), str(folder)))
    block_size = settings.get("engine.block_size") or record.manifest.setup.conditions.get(
        "block_size"
    )
    layout = Layout(block_size or 1)
    if stored := record.manifest.setup.details.get("layout"):
        layout = Layout.from_stored(stored)
    in_table = [a for a in record.attempts if a.valid and a.load == record.manifest.loads[0]]
    arms = {arm.name: _Explained() for arm in record.manifest.arms}
    uncached = {arm.name for arm in record.manifest.arms if arm.uncached}
    trajectories, order = Trajectories(folder), [task.id for task in record.manifest.tasks]
    for attempt in sorted(in_table, key=lambda attempt: order.index(attempt.task)):
        if not attempt.trajectory:
            raise BadInput(f"{folder} was kept without its text, which explain needs.")
        arm, views = arms[attempt.arm], trajectories.of(attempt)["views"]
        rules = replace(layout, caching=False) if attempt.arm in uncached else layout
        explainer = Explainer(tokenizer, rules, live=attempt.source == "measured")
        for sent, call in zip(unpack(views), record.calls[attempt.attempt_id], strict=True):
            found = explainer.explain(sent, call)
            arm.breaks += [{"task": attempt.task, "call": call.call} | each for each in found]
        arm.causes += explainer.causes
        arm.totals += explainer.totals
        arm.lost += [{"task": attempt.task} | fact for fact in attempt.lost_facts]
    unlike = sum(arm.totals["unlike"] for arm in arms.values())
    warnings = summary["warnings"]
    if unlike:
        warnings.append(
            f"In {unlike} calls the engine counted another prompt length than this tokenizer and "
            "template give. U is the engine's, but its split into causes is approximate."
        )
    return {
        "source": summary["source"],
        "arms": [arm.describe(name) for name, arm in arms.items()],
        "notes": summary["notes"] + notes,
        "warnings": list(map(singular, warnings)),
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
        f"In {len(frozen)} calls the provider's cached count stood still while the prompt grew, so "
        f"{again:,} tokens were paid for again. The client, or a proxy, may not move its cache "
        "breakpoint, or may change something early in the prompt at every call."
    )
    return [singular(warning)] * bool(frozen)
