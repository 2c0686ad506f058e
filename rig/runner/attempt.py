"""Measures one attempt."""

import json
from contextlib import suppress
from dataclasses import dataclass

from rig.engines.base import EngineFault
from rig.errors import BadInput, RigError
from rig.files import digest
from rig.meters.forgetting import facts, refetches, repeated_commands
from rig.meters.watch import OTHER_CLIENT, RESTARTED, Watch
from rig.meters.window import Window
from rig.policies.spec import Policy
from rig.record.schema import Attempt, Block, Preload
from rig.record.views import pack
from rig.record.writer import patch_file, safe_name
from rig.runner.bench import Bench
from rig.tokens.tokenizer import Tokenizer
from rig.turns import Turns


class Disturbed(RigError):
    """Something outside the study spoiled a measurement."""


@dataclass(frozen=True)
class Arm:
    policy: Policy
    preloads: dict[str, Preload]
    """By task. Empty for an arm without a preload."""


def measure(
    bench: Bench, block: Block, arm: Arm, task: str, salt: str
) -> tuple[Attempt, BaseException | None]:
    """Give the attempt's line, not yet committed, and the exception that made it invalid, if any.

    Whatever the model does ends in a status and is valid. An exception is never the model's doing.
    """
    caller = bench.caller(block.block, block.arm, task)
    assert caller.attempt_id
    preload = arm.preloads.get(task)
    tokenizer = bench.tokenizer_for(task)
    turns = Turns(arm.policy, caller, tokenizer, salt, preload.text if preload else "")
    status, fault = None, None
    with bench.workload.episode(task, turns) as episode:
        watch, window = bench.watch(), bench.window()
        try:
            if bench.simulated:
                status = episode.play()
            else:
                with watch, window:
                    status = episode.play()
                watch.settle(caller.prompt_tokens, caller.output_tokens)
                raise_if_disturbed(bench, watch, window)
        except BaseException as error:
            fault = error

    name = None
    if bench.writer.keeps_files:
        name = (
            f"trajectories/{safe_name(block.arm)}/{safe_name(task)}.{caller.attempt_id}.traj.json"
        )
        labels = {"instance_id": task, "attempt_id": caller.attempt_id, "arm": block.arm}
        more = {"source": caller.source, "valid": fault is None, "views": pack(turns.seen)}
        bench.writer.save(name, json.dumps(episode.trajectory() | labels | more))
    patch = None if fault or episode.patch is None else digest(episode.patch)
    if patch:
        bench.writer.save(patch_file(patch), episode.patch or "")
    line = Attempt(
        attempt_id=caller.attempt_id,
        block=block.block,
        arm=block.arm,
        task=task,
        repeat=block.repeat,
        source=caller.source,
        status=status or type(fault).__name__,
        valid=fault is None,
        invalid_reason=(str(fault) or "interrupted") if fault else None,
        flags=sorted(watch.flags),
        calls=caller.calls,
        format_errors=episode.format_errors,
        changed_prompts=turns.view.changed_prompts,
        start_s=window.start_s,
        end_s=window.end_s,
        tool_s=episode.tool_s,
        energy_j=window.energy.gross_j,
        net_energy_j=window.energy.above(block.idle_w),
        counter_j=window.energy.counter_j,
        sampled_j=window.energy.sampled_j,
        kv_occupancy_s=watch.kv_occupancy_s,
        preemptions=watch.preemptions,
        patch=patch,
        trajectory=name,
    )
    if bench.simulated:
        line.start_s = line.end_s = line.tool_s = None
    if line.valid and turns.history:
        _count_forgetting(line, turns, tokenizer)
    if preload:
        _charge(line, preload, block.idle_w)
    return line, fault


def raise_if_disturbed(bench: Bench, watch: Watch, window: Window) -> None:
    if bench.study.engine.allow_other_traffic and OTHER_CLIENT in watch.problems:
        watch.problems.remove(OTHER_CLIENT)
        watch.flags.add(OTHER_CLIENT)
    if window.energy.gap:
        watch.problems.add("the GPU's telemetry has a gap")
    if RESTARTED in watch.problems:  # and so it must be checked again
        raise EngineFault(RESTARTED)
    if watch.problems:
        raise Disturbed("; ".join(sorted(watch.problems)))


def _count_forgetting(line: Attempt, turns: Turns, tokenizer: Tokenizer) -> None:
    line.saved_files = turns.saved_files
    with suppress(BadInput):  # an attached server may have a template that the rig lacks
        line.history_tokens = len(tokenizer.prompt_ids(turns.history, turns.seen[-1].tools))
    if line.source == "measured":
        line.repeated_commands = repeated_commands(turns.actions)
        line.refetches = refetches(turns.actions, turns.seen)
    else:
        line.used_facts, line.lost_facts = facts(turns.history, turns.actions, turns.seen)


def _charge(line: Attempt, preload: Preload, idle_w: float | None) -> None:
    """The search ran once, before the engine started. Every attempt that uses it pays for it."""
    line.preload, line.preload_s = preload.sha256, preload.query_s
    net_j = preload.query_net_j
    if net_j is None or idle_w is None or line.energy_j is None or line.net_energy_j is None:
        line.energy_j = line.net_energy_j = None
    else:
        line.energy_j += net_j + idle_w * preload.query_s
        line.net_energy_j += net_j
