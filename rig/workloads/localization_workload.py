"""The work of `rig run` with `tasks.kind: localization`. An answer is stored as a patch is."""

from collections.abc import Sequence

from rig.core.errors import BadInput
from rig.core.terminal import say
from rig.record.folder import patch_file
from rig.record.reader import read_attempts
from rig.record.schema import Grade, Preload
from rig.record.store import Store
from rig.study.settings import Study
from rig.workloads.localization.scoring import grade_answer, recall
from rig.workloads.localization.selection import select_tasks
from rig.workloads.task_workload import TaskWorkload, patch_text
from rig.workloads.tasks.task import Task


class LocalizationWorkload(TaskWorkload):
    def __init__(self, study: Study, fetch: bool = True) -> None:
        """Without `fetch`, it is good for a plan only: tasks that are not here lack targets."""
        selection = select_tasks(study.tasks, fetch)
        # The kind of task decides the prompt, so this name is no choice of `agent.prompt`.
        agent = study.agent.model_copy(update={"prompt": "localization"})
        super().__init__(study, selection.tasks, agent)
        for note in selection.notes() if fetch else ():
            say(note)
        self.notes += selection.notes()
        self.details["left_out"] = dict(selection.left_out)

    def _find_preloads(self, tasks: Sequence[Task]) -> list[Preload]:
        found = super()._find_preloads(tasks)
        for preload in found:
            preload.recall = recall(preload.blocks, self._tasks[preload.task].targets)
        return found

    def grade(self, store: Store) -> None:
        """Score each answer that has no score yet."""
        answers = {(a.task, a.patch) for a in read_attempts(store.folder) if a.valid and a.patch}
        ungraded = answers - {(line.task, line.patch) for line in store.read(Grade)}
        for task, answer in sorted(ungraded) if self._study.tasks.grade else ():
            verdict = grade_answer(task, patch_text(store, answer), self._tasks[task].targets)
            if verdict.patch != answer:
                raise BadInput(f"{store.folder / patch_file(answer)} was changed after the run.")
            store.commit(verdict)
