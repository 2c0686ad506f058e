"""The order in which attempts are made."""

from collections.abc import Container, Sequence
from dataclasses import dataclass

from rig.study import Study


@dataclass(frozen=True)
class PlannedBlock:
    arm: str
    repeat: int
    tasks: list[str]


def plan_blocks(
    study: Study, tasks: Sequence[str], done: Container[tuple[str, str, int]] = ()
) -> list[PlannedBlock]:
    """The blocks still to be run. `done` holds the (arm, task, repeat) of valid attempts."""
    blocks = [
        PlannedBlock(arm.name, 1, [task for task in tasks if (arm.name, task, 1) not in done])
        for arm in study.arms
    ]
    return [block for block in blocks if block.tasks]
