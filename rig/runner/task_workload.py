"""The work of `rig run`: an agent attempts tasks, and its patches are graded."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager

from rig.agent.episode import AgentEpisode
from rig.agent.prompt import load_prompt
from rig.errors import BadInput
from rig.files import digest
from rig.record.reader import read_lines
from rig.record.schema import Attempt, Grade, Source, TaskEntry
from rig.record.writer import Writer, patch_file, safe_name
from rig.study import Study
from rig.tasks.bubblewrap import check_sandbox
from rig.tasks.grade import grade
from rig.tasks.load import load_tasks
from rig.tasks.workspace import open_workspace
from rig.turns import Turns


class TaskWorkload:
    def __init__(self, study: Study) -> None:
        self._study = study
        self._tasks = {task.instance_id: task for task in load_tasks(study.tasks)}
        self.source: Source = study.source
        self.tasks = [TaskEntry(id=key, repo=task.repo) for key, task in self._tasks.items()]
        self.tools = load_prompt(study.agent).tools
        sandbox = study.agent.sandbox
        self._sandboxed = self.source == "measured" if sandbox == "auto" else sandbox != "none"

    def fingerprint(self) -> str:
        return digest({key: task.fingerprint() for key, task in self._tasks.items()})

    def check(self) -> None:
        for program in ("bash", "git"):
            if not shutil.which(program):
                raise BadInput(f"tasks need {program}. Install it.")
        if self._sandboxed:
            check_sandbox()
        for key, task in self._tasks.items():
            if self.source == "scripted" and not task.walkthrough:
                raise BadInput(f"{key} has no walkthrough. Write one, or set agent.replies=live.")

    @contextmanager
    def episode(self, task: str, turns: Turns) -> Iterator[AgentEpisode]:
        with open_workspace(self._tasks[task], self._sandboxed) as workspace:
            yield AgentEpisode(self._study.agent, self._tasks[task], workspace, turns)

    def settle(self, writer: Writer) -> None:
        """Grade each patch that has no grade yet."""
        graded = {(line.task, line.patch) for line in read_lines(writer.folder, Grade)}
        for attempt in read_lines(writer.folder, Attempt):
            if not attempt.valid or not attempt.patch or (attempt.task, attempt.patch) in graded:
                continue
            task = self._tasks[attempt.task]
            patch = (writer.folder / patch_file(attempt.patch)).read_bytes().decode()
            with open_workspace(task, self._sandboxed) as workspace:
                verdict, log = grade(task, patch, workspace, self._study.tasks.test_timeout_s)
            writer.save(f"test-logs/{safe_name(attempt.task)}.{attempt.patch}.log", log)
            writer.commit(verdict)
            graded.add((attempt.task, attempt.patch))
