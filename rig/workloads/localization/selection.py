"""Chooses a study's localization tasks, leaving out those that have no target."""

from collections import defaultdict
from dataclasses import dataclass, field

from rig.core.errors import BadInput
from rig.study.settings import TaskSettings
from rig.workloads.localization.targets import NO_BLOCK, NoTargets, find_targets, source_hunks
from rig.workloads.tasks.load import balanced, listed_tasks, too_few
from rig.workloads.tasks.prepared import is_prepared, prepared_tree
from rig.workloads.tasks.task import Task

NAMED = 5  # of the tasks that were left out for one reason


@dataclass
class Selection:
    tasks: list[Task] = field(default_factory=list)
    left_out: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """The ids of tasks, by the reason."""
    unchecked: int = 0
    """How many of `tasks` have not been fetched, and so may yet turn out to have no target."""

    def notes(self) -> list[str]:
        found = [
            f"Left out, since {reason}: {', '.join(ids[:NAMED])}"
            + (f" and {len(ids) - NAMED:,} more tasks." if ids[NAMED:] else ".")
            for reason, ids in self.left_out.items()
        ]
        if self.unchecked:
            found.append(
                f"The checkouts of {self.unchecked:,} tasks are not here yet. Any of them whose "
                "patch touches no function or class will be left out; rig prepare finds out which."
            )
        return found


def select_tasks(settings: TaskSettings, fetch: bool = True) -> Selection:
    """With `tasks.select`, the next task takes the place of each that is left out."""
    chosen, candidates = Selection(), []
    for task in listed_tasks(settings):
        if source_hunks(task.patch):
            candidates.append(task)
        else:
            chosen.left_out[NO_BLOCK].append(task.instance_id)
    wanted = None if settings.ids else settings.select
    if wanted and wanted > len(candidates):
        raise too_few(wanted, len(candidates))
    for task in balanced(candidates, settings.seed) if wanted else candidates:
        if len(chosen.tasks) == wanted:
            break
        if not fetch and not is_prepared(task):
            chosen.tasks.append(task)
            chosen.unchecked += 1
            continue
        try:
            targets = find_targets(prepared_tree(task), task.patch)
        except NoTargets as reason:
            chosen.left_out[str(reason)].append(task.instance_id)
        else:
            chosen.tasks.append(task.model_copy(update={"targets": targets}))
    if not chosen.tasks:
        raise BadInput(" ".join([f"no task in {settings.source} has a target.", *chosen.notes()]))
    if wanted and wanted > len(chosen.tasks):
        raise too_few(wanted, len(chosen.tasks))
    return chosen
