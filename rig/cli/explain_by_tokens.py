"""The part of `rig explain` that needs a record: that of a run, or of a prediction."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rig.cache.layout import Layout
from rig.cli.recorded import make_job, study_of_run
from rig.cli.talks import as_predicted
from rig.core.errors import BadInput
from rig.core.grammar import counted
from rig.core.messages import Exchange, Request
from rig.logs.formats.mini_swe_agent import read_mini
from rig.logs.trace import Trace
from rig.logs.workload import TraceWorkload
from rig.record.prices import Prices
from rig.record.reader import Record
from rig.record.schema import Attempt
from rig.record.trajectories import Trajectories
from rig.record.views import unpack
from rig.record.whole import read_record
from rig.report.summary import summarize
from rig.results.bill import describe_arm
from rig.results.breaks import Explainer
from rig.results.losses import judge
from rig.settings.load import override
from rig.settings.study import Study
from rig.tokens.tokenizer import Tokenizer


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


def explain_predicted(
    paths: Sequence[str], policies: Sequence[str], settings: Mapping[str, Any]
) -> dict[str, Any]:
    job = make_job(paths, policies, {"arms": ["eager"], **settings}, predicting=True)
    assert isinstance(job.workload, TraceWorkload)
    exchanges: dict[str, Sequence[Exchange]] = {}
    record = job.in_memory(exchanges=exchanges)
    if not record.manifest.own_provider:
        return _explained(record, job.study, lambda attempt: exchanges[attempt.attempt_id], {})
    traces = {trace.id: trace for trace in job.workload.recordings.traces}
    return _by_counts(record, lambda a: (traces[a.task], exchanges[a.attempt_id]))


def _by_counts(
    record: Record, text: Callable[[Attempt], tuple[Trace, Iterable[Exchange]]]
) -> dict[str, Any]:
    """For a prediction about the logs' own provider, whose tokenizer is not to be had."""
    manifest, arms = record.manifest, []
    prices = Prices(**manifest.prices) if manifest.prices else None
    for arm in manifest.arms:
        talks, lost = [], []
        for attempt in record.attempts:
            if attempt.valid and (attempt.arm, attempt.load) == (arm.name, manifest.loads[0]):
                trace, sent = text(attempt)
                talks += (some := as_predicted(trace, record.calls[attempt.attempt_id], sent))
                judge([each for talk in some for each in talk.calls], prices, None)
                lost += [{"task": attempt.task} | fact for fact in attempt.lost_facts]
        arms.append(describe_arm(arm.name, talks, prices) | {"lost_facts": lost})
    summary = summarize(record, prices=prices)
    return {
        "source": summary["source"],
        "arms": arms,
        "notes": summary["notes"],
        "warnings": summary["warnings"],
    }


def explain_run(folder: Path, settings: Mapping[str, Any]) -> dict[str, Any]:
    record = read_record(folder)
    if not record.manifest.setup:
        raise BadInput(f"{folder} holds no attempt yet.")
    study, notes = (record.manifest.study, []) if "model" in settings else study_of_run(folder)
    trajectories = Trajectories(folder)

    def exchanges(attempt: Attempt) -> Iterable[Exchange]:
        if not attempt.trajectory:
            raise BadInput(f"{folder} was kept without its text, which explain needs.")
        return unpack(trajectories.of(attempt)["views"])

    def text(attempt: Attempt) -> tuple[Trace, Iterable[Exchange]]:
        sent, trace = list(exchanges(attempt)), read_mini(trajectories.of(attempt))
        trace.id = attempt.task
        if not trace.turns:
            trace.requests = [Request(each.prompt, each.tools) for each in sent]
        return trace, sent

    if record.manifest.own_provider:
        return _by_counts(record, text)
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
