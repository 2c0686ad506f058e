"""The order in which attempts are made."""

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass
from itertools import product

from rig.study import Study

TASKS_PER_SHARD = 10


@dataclass(frozen=True)
class PlannedBlock:
    arm: str
    repeat: int
    shard: int
    tasks: list[str]


def count_shards(study: Study, tasks: int) -> int:
    return min(tasks, study.protocol.shards or math.ceil(tasks / TASKS_PER_SHARD))


def plan_blocks(
    study: Study, all_tasks: int, tasks: Sequence[str], done: Container[tuple[str, str, int]] = ()
) -> list[PlannedBlock]:
    """The blocks still to be run. `done` holds the (arm, task, repeat) of valid attempts.

    Each shard is finished under all arms before the next begins, so that a run cut short leaves
    complete pairs. The arms' order turns by one from shard to shard, so that none is always first.
    A part of the study's tasks is cut into shards of the size that the whole would have.
    """
    shards = math.ceil(count_shards(study, all_tasks) * len(tasks) / all_tasks)
    arms = [arm.name for arm in study.arms]
    blocks = []
    rounds = product(range(1, study.protocol.repeats + 1), range(shards))
    for turn, (repeat, shard) in enumerate(rounds):
        part = tasks[shard * len(tasks) // shards : (shard + 1) * len(tasks) // shards]
        for arm in arms[turn % len(arms) :] + arms[: turn % len(arms)]:
            if todo := [task for task in part if (arm, task, repeat) not in done]:
                blocks.append(PlannedBlock(arm, repeat, shard + 1, todo))
    return blocks
