"""Plays one attempt, and writes what it left."""

import json
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass

from rig.errors import BadInput
from rig.files import digest
from rig.meters.alone import hits_when_alone
from rig.meters.calls import Caller
from rig.meters.clock import now_s
from rig.meters.forgetting import Facts, refetches, repeated_commands
from rig.policies.spec import Policy
from rig.record.schema import ALONE, Attempt, Block, Preload
from rig.record.views import pack
from rig.record.writer import patch_file, safe_name
from rig.runner.bench import Bench
from rig.runner.interference import Interference
from rig.runner.metering import Metering
from rig.tokens.tokenizer import Tokenizer
from rig.turns import Turns


@dataclass(frozen=True)
class Arm:
    policy: Policy
    preloads: dict[str, Preload]
    """By task. Empty for an arm without a preload."""


def measure(
    bench: Bench,
    block: Block,
    arm: Arm,
    caller: Caller,
    salt: str,
    metering: Metering | None,
    wait: Callable[[], None] | None,
) -> tuple[Attempt, BaseException | None]:
    """Give the attempt's line, not yet committed, and the exception that made it invalid, if any.

    Whatever the model does ends in a status and is valid. An exception is never the model's doing.
    """
    task, protocol = caller.task, bench.study.protocol
    assert caller.attempt_id and task
    preload, tokenizer = arm.preloads.get(task), bench.tokenizer_for(task)
    pause_s = 0 if bench.simulated else protocol.tool_pause_s
    interference = Interference(block.rho, [protocol.seed, task, block.repeat], pause_s, wait)
    turns = Turns(arm.policy, caller, tokenizer, salt, preload.text if preload else "")
    turns.keeps_cache = interference.keeps_cache
    status, fault = None, None
    with bench.workload.episode(task, turns) as episode:
        start_s = end_s = now_s()
        try:
            with metering.on() if metering else nullcontext():
                start_s = now_s()
                try:
                    status = episode.play()
                finally:
                    end_s = now_s()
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
        rho=block.rho,
        concurrency=block.concurrency,
        source=caller.source,
        status=status or type(fault).__name__,
        valid=fault is None,
        invalid_reason=(str(fault) or "interrupted") if fault else None,
        calls=caller.calls,
        format_errors=episode.format_errors,
        changed_prompts=turns.view.changed_prompts,
        saved_files=turns.saved_files,
        start_s=None if bench.simulated else start_s,
        end_s=None if bench.simulated else end_s,
        tool_s=None if bench.simulated else episode.tool_s + interference.paused_s,
        patch=patch,
        trajectory=name,
    )
    if line.valid:
        _count_forgetting(line, turns, bench)
        with suppress(BadInput):  # an attached server may have a template that the rig lacks
            _count_tokens(line, turns, caller, tokenizer, bench.block_size)
    return line, fault


def _count_forgetting(line: Attempt, turns: Turns, bench: Bench) -> None:
    if line.source == "measured":
        line.repeated_commands = repeated_commands(turns.actions)
        line.refetches = refetches(turns.actions, turns.seen)
    elif turns.history:
        facts = bench.facts.get(line.task)
        if facts is None or facts.history != turns.history:
            facts = Facts(turns.history, turns.actions, turns.seen)
        if bench.simulated:
            bench.facts[line.task] = facts
        line.used_facts, line.lost_facts = len(facts.uses), facts.lost(turns.seen)


def _count_tokens(
    line: Attempt, turns: Turns, caller: Caller, tokenizer: Tokenizer, block_size: int
) -> None:
    if turns.history and line.status != "ContextOverflow":
        line.history_tokens = len(tokenizer.prompt_ids(turns.history, turns.seen[-1].tools))
    if line.load != ALONE:
        line.hits_when_alone = hits_when_alone(turns.seen, caller.hits, tokenizer, block_size)
