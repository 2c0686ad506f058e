"""Replaying and predicting recorded turns, for programs and for the command line.

A recording is a trajectory, which is one conversation, or a request log, which has the requests of
any number of conversations.
"""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rig.core.errors import BadInput
from rig.core.messages import Request
from rig.logs.load import Recordings, load_recordings
from rig.logs.provider_notes import about_own_provider
from rig.logs.recorded_work import AsLogged
from rig.logs.requests import NO_REPLY
from rig.logs.trace import Trace
from rig.logs.workload import TraceWorkload
from rig.measure.cards.estimate import profile_for
from rig.measure.loop.job import Job
from rig.record.kind import LIVE_STUDY, REPLAY
from rig.record.prices import load_prices
from rig.record.reader import read_manifest
from rig.record.schema import ALONE
from rig.report.api import Results
from rig.settings.study import NO_MODEL, TASKS_PER_SEAT, ArmSettings, ProtocolSettings, Study
from rig.workflows.choose_kind import choose_kind
from rig.workflows.finish import finish
from rig.workflows.recorded_settings import runs_among, study_for

SPLIT_SWEEP = "split:every=5/10/20/40"
LEAVE_THE_SERVER = {"prices", "extra_calls", "did_worse", "as_good", "as_good_on"}
"""The settings that change nothing about the server or its load."""
SAME_COUNTS = 0.01  # as a share
SHARD_FOR_EACH_RECORDING = 10**6  # more shards than there can be recordings
Paths = str | Path | Sequence[str | Path]


def predict(
    paths: Paths,
    *,
    out: str | Path | None = None,
    policies: Sequence[str] = (),
    settings: Mapping[str, Any] | None = None,
) -> Results:
    """Play recorded turns under each policy through a simulated cache, and return the results.

    This is `rig.predict`, the Python form of `rig predict`, which compares policies without a GPU.
    `settings` are a study's, by dotted key.

    Without `out`, the record stays in memory and no folder is written. With it, the record and
    report.html go there, and a second call makes only the attempts that the folder lacks.

    It raises BadInput for wrong recordings or settings, for an `out` that holds another study, and
    at a policy's first crash. With `out`, it raises Incomplete, which carries the results, if
    faults left attempts undone.
    """
    return finish(make_job(paths, policies, settings or {}, predicting=True), out)


def replay(
    paths: Paths,
    *,
    out: str | Path | None = None,
    policies: Sequence[str] = (),
    settings: Mapping[str, Any] | None = None,
) -> Results:
    """Send recorded turns under each policy to a real engine, and return what was measured.

    This is `rig.replay`, the Python form of `rig replay`. Every policy gets the same turns, so it
    compares their costs and says nothing of quality. `settings` are a study's, by dotted key.

    It writes the record and report.html to `out`, or by default to runs/replay. A second call
    resumes there, and makes only the attempts that the folder lacks.

    It raises BadInput for wrong recordings or settings, a folder that holds another study, or a
    policy that only ever crashes. If faults or crashes spoiled only some attempts, it raises
    Incomplete, which carries the results. Both are kinds of RigError.
    """
    return finish(make_job(paths, policies, settings or {}, predicting=False), out)


def make_job(
    paths: Paths,
    policies: Sequence[str],
    settings: Mapping[str, Any],
    predicting: bool,
    untangle: bool = False,
) -> Job:
    """Read the recordings, and return the job that predicts or replays them, without running it.

    Request logs become conversations if a policy is to be tried on them, or with `untangle`. In a
    prediction, a bare `split` stands for a sweep of its `every`. A live run may be predicted once
    here, in memory, to learn whether its own counts must stand in for the model of the cache.

    It raises BadInput for wrong recordings or settings.
    """
    paths = [paths] if isinstance(paths, str | Path) else paths
    if not predicting:
        return _replay(paths, policies, settings, untangle)
    policies = [SPLIT_SWEEP if policy == "split" else policy for policy in policies]
    if _is_about_its_own_server(paths, settings) and not _reproduces_its_counts(paths[0]):
        settings = {**settings, "engine.own_provider": True}
    return _prediction(paths, policies, settings, untangle)


def _replay(
    paths: Sequence[str | Path],
    policies: Sequence[str],
    settings: Mapping[str, Any],
    untangle: bool,
) -> Job:
    """Return the job that measures the recorded turns on a real engine."""
    study, notes = study_for(paths, policies, settings, predicting=False)
    study, recordings = _read(paths, policies, study, untangle)
    study = _with_bound_thinking(study, recordings.traces, is_own_model=False)
    workload = _for_load(TraceWorkload(recordings, REPLAY, notes), study.protocol)
    return Job("replay", study, workload, [task.id for task in workload.tasks])


def _prediction(
    paths: Sequence[str | Path],
    policies: Sequence[str],
    settings: Mapping[str, Any],
    untangle: bool,
) -> Job:
    """Return the job that plays the recorded turns through a simulated cache, with no GPU."""
    study, notes = study_for(paths, policies, settings, predicting=True)
    study, recordings = _read(paths, policies, study, untangle)
    names_a_model = "model" in settings or "engine.url" in settings
    if recordings.have_only_ids and not names_a_model and "card" not in settings:
        # Token ids need no tokenizer, so no default model stands in.
        study = study.model_copy(update={"model": NO_MODEL, "chat_template": None})
        notes = []
    kind, study = choose_kind(paths, settings, study, recordings)
    if kind.has_providers_counts:
        notes = list(about_own_provider(recordings))
        recordings.gaps.pop(NO_REPLY, None)  # the provider counted those replies
    study = study.model_copy(update={"protocol": _for_predicting(study, recordings.requests)})
    # On a hosted cache, a model is named only for its tokenizer.
    is_own_model = not names_a_model or bool(study.engine.hosted)
    study = _with_bound_thinking(study, recordings.traces, is_own_model)

    workload = TraceWorkload(recordings, kind, notes)
    if kind.has_providers_counts:
        prices = load_prices(study.prices) if study.prices else None
        workload.own = AsLogged(prices, study.engine.max_context, recordings.longest_prompts)
    workload = _for_load(workload, study.protocol)
    workload.spread_s = _spread_of_starts_s(study.protocol, workload)
    return Job("predict", study, workload, [task.id for task in workload.tasks])


def _read(
    paths: Sequence[str | Path], policies: Sequence[str], study: Study, untangle: bool
) -> tuple[Study, Recordings]:
    """Reads the recordings. A request log that stays whole has one arm: itself, as it stands."""
    recordings = load_recordings(paths, study.agent.max_calls, study.protocol.estimate_prefix)
    if untangle or set(policies) - {"eager"}:
        recordings.untangle()
    if not recordings.requests:
        return study, recordings
    if trajectories := [trace for trace in recordings.traces if trace.turns]:
        log = next(trace for trace in recordings.traces if trace.requests)
        raise BadInput(
            f"{log.id} is a request log and {trajectories[0].id} a trajectory. Give one kind "
            "only, or a --policy."
        )
    as_it_stands = ArmSettings(name="recorded", policy="eager")
    return study.model_copy(update={"arms": [as_it_stands]}), recordings


def _for_load(workload: TraceWorkload, protocol: ProtocolSettings) -> TraceWorkload:
    """Adds copies of the recordings, where more agents are to run at once than there are.

    It also tells the workload whether to send its requests at their logged times.
    """
    workload.at_logged_times = bool(protocol.at_logged_times)
    agents = max(protocol.concurrency)
    if agents > len(workload.tasks):
        return workload.with_agents(TASKS_PER_SEAT * agents)
    return workload


def _spread_of_starts_s(protocol: ProtocolSettings, workload: TraceWorkload) -> float:
    """Agents that began together would stay in step, so they begin within one pause's length."""
    if max(protocol.concurrency) == 1 or protocol.arrival_s or protocol.take_turns:
        return 0.0
    uses_recorded_pauses = protocol.recorded_pauses
    if uses_recorded_pauses is None:
        uses_recorded_pauses = not protocol.tool_pause_s
    return workload.usual_pause_s if uses_recorded_pauses else protocol.tool_pause_s


def _is_about_its_own_server(paths: Sequence[str | Path], settings: Mapping[str, Any]) -> bool:
    """Whether this is one live run of the whole history, and only the policy is to change.

    Only then can the run's own counts stand in, should the model of the cache not reproduce them.
    """
    if len(paths) != 1 or not runs_among(paths):
        return False
    manifest = read_manifest(Path(paths[0]))
    ran_plainly = not manifest.arms[0].edits and manifest.loads[0] == ALONE
    return manifest.kind == LIVE_STUDY and ran_plainly and settings.keys() <= LEAVE_THE_SERVER


def _reproduces_its_counts(run: str | Path) -> bool:
    """Whether the model of the cache gives a run's own totals.

    A server's template, or its model's spelling of a reply, may not be what the rig assumes. Then
    the model is wrong about the run itself, and a prediction must start from the run's counts.
    """
    record = _prediction([run], ["eager"], {}, untangle=False).in_memory()
    assert record.manifest.setup
    counted = record.manifest.setup.details["recordings"]
    if counted["cached_tokens"] is None:
        return True
    calls = [call for calls in record.calls.values() for call in calls]
    prompt = sum(call.prompt_tokens or 0 for call in calls)
    uncached = prompt - sum(call.cached_tokens or 0 for call in calls)
    counted_uncached = counted["prompt_tokens"] - counted["cached_tokens"]
    same_prompts = math.isclose(prompt, counted["prompt_tokens"], rel_tol=SAME_COUNTS)
    return same_prompts and math.isclose(uncached, counted_uncached, rel_tol=SAME_COUNTS)


def _for_predicting(study: Study, requests: Sequence[Request]) -> ProtocolSettings:
    """Adapts the protocol to a prediction, where no drift of a machine has to be evened out."""
    at_logged_times = True if _can_keep_logged_times(study, requests) else None
    protocol = study.protocol.model_copy(update={"at_logged_times": at_logged_times})
    if len(protocol.concurrency) > 1:
        return protocol
    agents = protocol.concurrency[0]
    if agents == 1 and protocol.cache_scope != "block":
        # All arms of one recording come in a row, so that its text is tokenized once.
        return protocol.model_copy(update={"shards": SHARD_FOR_EACH_RECORDING})
    if study.engine.blocks and len(protocol.rho) == 1:
        # Each lower power of two is tried too, to tell from how many agents on a policy pays.
        fewer = [2**power for power in range((agents - 1).bit_length())]
        return protocol.model_copy(update={"concurrency": [*fewer, agents]})
    return protocol


def _can_keep_logged_times(study: Study, requests: Sequence[Request]) -> bool:
    """Requests can overlap as they did only if each has a time, and the engine's speed is known."""
    if study.protocol.at_logged_times is False or max(study.protocol.concurrency) > 1:
        return False
    if study.engine.hosted or not requests or any(each.sent_s is None for each in requests):
        return False
    profile = profile_for(study)
    return bool(profile and profile.step_costs)


def _with_bound_thinking(study: Study, traces: list[Trace], is_own_model: bool) -> Study:
    """Some providers drop a model's thinking once the text before it is edited.

    That holds for the logs' own model, and not for another that is given their turns.

    This sets each conversation's `binds_thinking` in place, and returns the study with
    `protocol.bound_thinking` on if any has it.
    """
    is_wanted = study.protocol.bound_thinking
    if is_wanted is None:
        is_wanted = is_own_model
    conversations = [each for trace in traces for each in trace.conversations]
    for conversation in conversations:
        has_thinking = any("reasoning" in message for message in conversation.messages)
        conversation.binds_thinking = conversation.binds_thinking and is_wanted and has_thinking
    if not any(conversation.binds_thinking for conversation in conversations):
        return study
    protocol = study.protocol.model_copy(update={"bound_thinking": True})
    return study.model_copy(update={"protocol": protocol})
