"""The part of `rig explain` that needs a record: that of a run, or of a prediction.

Where the model's tokenizer is known, each loss is traced to a token. A record of a provider's own
cache has no tokenizer, and is explained from its counts. A break is a place where a call lost hits
that it could have had. An exchange is what one call sent, with its reply.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rig.cache.layout import Layout
from rig.core.errors import BadInput
from rig.core.messages import Exchange
from rig.core.notes import note
from rig.logs.formats.mini_swe_agent import read_mini
from rig.logs.stored_trajectory import stored_trajectory
from rig.logs.trace import Trace
from rig.logs.workload import TraceWorkload
from rig.losses.by_tokens import Explainer
from rig.losses.from_record import judged_calls, knows_block_size
from rig.losses.from_requests import fixed_tokens_in
from rig.record.load import read_record
from rig.record.prices import Prices
from rig.record.reader import Record
from rig.record.schema import Attempt, Call
from rig.record.trajectories import Trajectories
from rig.record.views import unpack
from rig.report.notes.wording import in_words, notes_in
from rig.report.summary import summarize
from rig.results.bill import BilledConversation, describe_arm
from rig.settings.load import override
from rig.settings.study import Study
from rig.tokens.tokenizer import Tokenizer
from rig.workflows.recorded import make_job
from rig.workflows.recorded_settings import TOKEN_SETTINGS, study_of_run

SETTINGS_FOR_A_RUN = (*TOKEN_SETTINGS, "engine.block_size", "prices")
"""These may be given for a stored run, since they change nothing that it measured."""


@dataclass
class _ArmFindings:
    """Adds up what was found in one arm's attempts."""

    causes: Counter[str] = field(default_factory=Counter)
    """The uncached tokens, by their cause."""
    totals: Counter[str] = field(default_factory=Counter)
    """The sum of the attempts' `Explainer.totals`."""
    breaks: list[dict[str, Any]] = field(default_factory=list)
    lost_facts: list[dict[str, Any]] = field(default_factory=list)

    def add(
        self,
        attempt: Attempt,
        calls: Sequence[Call],
        exchanges: Iterable[Exchange],
        explainer: Explainer,
    ) -> None:
        """Take in an attempt's calls. The explainer must not have seen any other attempt."""
        for sent, call in zip(exchanges, calls, strict=True):
            place = {"task": attempt.task, "call": call.call}
            self.breaks += [place | details for details in explainer.explain(sent, call)]
        self.causes += explainer.causes
        self.totals += explainer.totals
        self.lost_facts += _lost_facts_of(attempt)

    def describe(self, name: str) -> dict[str, Any]:
        """Return the arm's entry in the explanation."""
        prompt_tokens = self.totals["prompt"]
        causes = [{"cause": cause, "tokens": tokens} for cause, tokens in self.causes.most_common()]
        return {
            "name": name,
            "prompt_tokens": prompt_tokens,
            "uncached_tokens": self.totals["uncached"] if prompt_tokens else None,
            "fixed_prefix_share": self.totals["fixed"] / prompt_tokens if prompt_tokens else None,
            "causes": causes,
            "breaks": self.breaks,
            "lost_facts": self.lost_facts,
        }


def explain_predicted(
    paths: Sequence[str], policies: Sequence[str], settings: Mapping[str, Any]
) -> dict[str, Any]:
    """Predict the policies on the recordings, and return the explanation of that prediction."""
    job = make_job(paths, policies, {"arms": ["eager"], **settings}, predicting=True)
    assert isinstance(job.workload, TraceWorkload)
    exchanges_by_attempt: dict[str, Sequence[Exchange]] = {}
    record = job.in_memory(exchanges=exchanges_by_attempt)

    def exchanges_of(attempt: Attempt) -> Sequence[Exchange]:
        return exchanges_by_attempt[attempt.attempt_id]

    if not record.manifest.own_provider:
        return _explain_by_tokens(record, job.study, exchanges_of, {})
    traces = {trace.id: trace for trace in job.workload.recordings.traces}

    def trajectory_of(attempt: Attempt) -> dict[str, Any]:
        return stored_trajectory(traces[attempt.task], with_counts=True)

    return _explain_by_counts(record, exchanges_of, trajectory_of)


def explain_run(folder: Path, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the explanation of a stored run, as it was measured."""
    for key in settings:
        section = key.partition(".")[0]
        if section not in SETTINGS_FOR_A_RUN and key not in SETTINGS_FOR_A_RUN:
            raise BadInput(
                f"{folder} is explained as it was measured, so {key} would change nothing. "
                "To predict its turns under that setting, add --policy eager."
            )
    record = read_record(folder)
    if not record.manifest.setup:
        raise BadInput(f"{folder} holds no attempt yet.")
    stored_study, notes = (
        (record.manifest.study, []) if "model" in settings else study_of_run(folder)
    )
    trajectories = Trajectories(folder)

    def exchanges_of(attempt: Attempt) -> Iterable[Exchange]:
        """Return an attempt's requests and replies, or raise BadInput if no text was kept."""
        if not attempt.trajectory:
            raise BadInput(f"{folder} was kept without its text, which explain needs.")
        return unpack(trajectories.of(attempt)["views"])

    if record.manifest.own_provider:
        return _explain_by_counts(record, exchanges_of, trajectories.of)
    study = override(stored_study, settings, (), str(folder))
    document = _explain_by_tokens(record, study, exchanges_of, settings)
    all_notes = [*notes_in(document["caveats"]), *notes]
    return {**document, **in_words(all_notes)}


def _explain_by_counts(
    record: Record,
    exchanges_of: Callable[[Attempt], Iterable[Exchange]],
    trajectory_of: Callable[[Attempt], dict[str, Any]],
) -> dict[str, Any]:
    """Explain a prediction about the logs' own provider, whose tokenizer is not to be had."""
    manifest = record.manifest
    prices = Prices(**manifest.prices) if manifest.prices else None
    attempts = _attempts_to_explain(record)
    arms = []
    for arm in manifest.arms:
        conversations = []
        lost_facts = []
        for attempt in attempts:
            if attempt.arm != arm.name:
                continue
            exchanges = list(exchanges_of(attempt))
            trajectory = trajectory_of(attempt)
            calls = record.calls[attempt.attempt_id]
            judged = judged_calls(manifest, attempt, calls, exchanges, trajectory)
            fixed_tokens = _fixed_tokens(read_mini(trajectory), calls, exchanges)
            for evidence in judged:
                evidence.fixed_tokens = fixed_tokens.get(evidence.call.call, 0)
            conversations.append(BilledConversation(attempt.task, None, judged))
            lost_facts += _lost_facts_of(attempt)
        arms.append(describe_arm(arm.name, conversations, prices) | {"lost_facts": lost_facts})
    summary = summarize(record, prices=prices)
    return {"source": summary["source"], "arms": arms, "caveats": summary["caveats"]}


def _fixed_tokens(
    trace: Trace, calls: Sequence[Call], exchanges: Sequence[Exchange]
) -> dict[int, int]:
    """Estimate the tokens of the tools and the system prompt, by the number of the agent's call."""
    known_tokens = {
        conversation.name: conversation.fixed_tokens for conversation in trace.conversations
    }
    by_call = {}
    for call, sent in zip(calls, exchanges, strict=True):
        if call.kind == "agent":
            fixed = known_tokens.get(call.conversation) or fixed_tokens_in(sent.prompt, sent.tools)
            by_call[call.call] = min(fixed, call.prompt_tokens or 0)
    return by_call


def _explain_by_tokens(
    record: Record,
    study: Study,
    exchanges_of: Callable[[Attempt], Iterable[Exchange]],
    settings: Mapping[str, Any],
) -> dict[str, Any]:
    """Explain a record by tokenizing each of its calls again, with the study's tokenizer."""
    manifest = record.manifest
    summary = summarize(record)
    tokenizer = Tokenizer(study)
    layout = _layout_of(record, settings)
    findings = {arm.name: _ArmFindings() for arm in manifest.arms}
    uncached_arms = {arm.name for arm in manifest.arms if arm.uncached}
    task_order = [task.id for task in manifest.tasks]
    attempts = _attempts_to_explain(record)
    attempts.sort(key=lambda attempt: task_order.index(attempt.task))
    previous_task = None
    for attempt in attempts:
        # The tokenizer remembers text, which the arms of one task mostly share.
        if attempt.task != previous_task:
            tokenizer.forget()
        previous_task = attempt.task
        arm_layout = replace(layout, caching=False) if attempt.arm in uncached_arms else layout
        explainer = Explainer(tokenizer, arm_layout, knows_block_size(manifest))
        calls = record.calls[attempt.attempt_id]
        findings[attempt.arm].add(attempt, calls, exchanges_of(attempt), explainer)

    notes = notes_in(summary["caveats"])
    calls_of_other_length = sum(arm.totals["other_length"] for arm in findings.values())
    if calls_of_other_length:
        notes.append(note("other_prompt_lengths", calls=calls_of_other_length))
    return {
        "source": summary["source"],
        "arms": [arm.describe(name) for name, arm in findings.items()],
        **in_words(notes),
    }


def _layout_of(record: Record, settings: Mapping[str, Any]) -> Layout:
    """Return the cache layout that the record stored, or else a plain one of its block size.

    The explainer needs it to tell which hits the cache could have served.
    """
    setup = record.manifest.setup
    assert setup
    stored = setup.details.get("layout")
    if stored:
        return Layout.from_stored(stored)
    block_size = settings.get("engine.block_size") or setup.conditions.get("block_size")
    return Layout(block_size or 1)


def _attempts_to_explain(record: Record) -> list[Attempt]:
    """Return the valid attempts at the first load, which are those in the report's table."""
    return [
        attempt
        for attempt in record.attempts
        if attempt.valid and attempt.load == record.manifest.loads[0]
    ]


def _lost_facts_of(attempt: Attempt) -> list[dict[str, Any]]:
    """Return the attempt's lost facts, each with the name of its task.

    A lost fact is something that the agent read and later typed, but that a policy had hidden by
    then.
    """
    return [{"task": attempt.task} | fact for fact in attempt.lost_facts]
