"""Measures one attempt."""

import json

from rig.files import digest
from rig.meters.calls import new_id
from rig.policies.spec import Policy
from rig.record.schema import Attempt, Block
from rig.record.writer import patch_file, safe_name
from rig.runner.bench import Bench
from rig.turns import Turns


def measure(
    bench: Bench, block: Block, policy: Policy, task: str, repeat: int
) -> tuple[Attempt, BaseException | None]:
    """Give the attempt's line, not yet committed, and the exception that cut it short, if any.

    Whatever the model does ends in a status and is valid. An exception is never the model's doing.
    """
    caller = bench.caller(block.block, block.arm, task)
    assert caller.attempt_id
    turns = Turns(policy, caller, bench.tokenizer, salt=new_id())
    fault = None
    with bench.workload.episode(task, turns) as episode, bench.window() as window:
        try:
            status = episode.play()
        except BaseException as error:
            fault, status = error, type(error).__name__

    name = f"trajectories/{safe_name(block.arm)}/{safe_name(task)}.{caller.attempt_id}.traj.json"
    labels = {"instance_id": task, "attempt_id": caller.attempt_id, "arm": block.arm}
    trajectory = episode.trajectory() | labels | {"source": caller.source}
    bench.writer.save(name, json.dumps(trajectory, indent=1))
    patch = None if fault or episode.patch is None else digest(episode.patch)
    if patch:
        bench.writer.save(patch_file(patch), episode.patch or "")
    line = Attempt(
        attempt_id=caller.attempt_id,
        block=block.block,
        arm=block.arm,
        task=task,
        repeat=repeat,
        source=caller.source,
        status=status,
        valid=fault is None,
        invalid_reason=(str(fault) or "interrupted") if fault else None,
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
        patch=patch,
        trajectory=name,
    )
    return line, fault
