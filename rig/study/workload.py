"""Defines the work of `rig run`: an agent attempts tasks, and its patches are graded.

The record refers to a patch by its hash, so equal patches for a task are graded once. A preload is
retrieved code that some arms get at the start of an attempt.
"""

import json
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from rig.core.checklist import Checklist
from rig.core.errors import BadInput, Disturbed
from rig.core.grammar import counted
from rig.core.hub import download, revision_of
from rig.core.ids import digest
from rig.core.notes import note
from rig.core.terminal import say
from rig.measure.call.branches import Conversations
from rig.measure.workload import Work, Workload
from rig.record.folder import patch_file, safe_name
from rig.record.kind import kind_of
from rig.record.reader import read_attempts
from rig.record.schema import ALONE, Attempt, Grade, Preload, TaskEntry
from rig.record.store import Store
from rig.settings.study import AgentSettings, Study
from rig.study.agent.prompt import load_prompt, script_for
from rig.study.agent.work import AgentWork
from rig.study.preload import check_encoder, find_preloads
from rig.study.tasks.grade import PARSERS, grade
from rig.study.tasks.harness import check_parser
from rig.study.tasks.shared import SharedWorkspace
from rig.study.tasks.task import Task
from rig.study.tasks.workspaces import Workspaces
from rig.tokens.template_checks import check_template
from rig.tokens.tokenizer import Tokenizer


class TaskWorkload(Workload):
    def __init__(self, study: Study, tasks: Sequence[Task], agent: AgentSettings) -> None:
        """Set up the work. `agent` is apart from `study`, since localization has its own prompt."""
        self._study = study
        self._agent = agent
        self._tasks = {task.instance_id: task for task in tasks}
        self._workspaces = Workspaces(study)
        self._grading = threading.Lock()
        self._needs_encoder = any(map(study.preloads, study.arms))
        self.kind = kind_of(study.source)
        self.tasks = [TaskEntry(id=key, repo=task.repo) for key, task in self._tasks.items()]
        self.tools = load_prompt(agent).tools
        self.details: dict[str, Any] = {}
        self.notes = []
        if any(task.sdist for task in self._tasks.values()):
            self.notes.append(note("source_release"))

    def fingerprint(self) -> str:
        """Return a hash of the tasks, by which a resumed run knows that they are the same."""
        return digest({key: task.fingerprint() for key, task in self._tasks.items()})

    def check(self, tasks: Sequence[str], checks: Checklist) -> None:
        """Before the engine starts, check that the tasks can be run and graded here.

        It also fetches what tasks without an image need, and notes the images' digests for the
        record.
        """
        chosen = [self._tasks[task] for task in tasks]

        def check_dependencies() -> str:
            """Raise BadInput if a task lacks its script, its log parser or the preload's package.

            Otherwise return the line that the checklist shows.
            """
            for task in chosen:
                script_for(self._agent, task)  # This is called only for what it raises.
                if self._study.tasks.grade and task.log_parser not in PARSERS:
                    check_parser(task)
            if self._needs_encoder:
                check_encoder()
            return f"{len(chosen)} found, and all that they need is installed"

        def check_workspaces() -> str:
            """Fetch what local tasks need, note the digests of the images, and return a summary.

            It raises BadInput if the sandbox or an image cannot be used here.
            """
            self.details["images"] = self._workspaces.check(chosen)
            if not self.details["images"]:
                return "ready, and these tasks need no container image"
            return f"ready, with {counted(len(self.details['images']), 'container images')}"

        checks.do("tasks", check_dependencies)
        checks.do("sandbox and images", check_workspaces)

    def check_template(self, tokenizer: Tokenizer, checks: Checklist) -> None:
        """Before the engine starts, add a check of the chat template, with the agent's tools.

        It fails if the template drops tool calls or their results, which the model would then never
        see. It only warns if earlier turns are rewritten, which costs cache hits. A run's checklist
        raises the failure as BadInput.
        """
        checks.do("chat template", lambda: check_template(tokenizer.template.render, self.tools))

    def prepare(self, tasks: Sequence[str]) -> dict[str, Any]:
        """Fetch and build all that a run would, and give the versions of what is now here."""
        study = self._study
        chosen = [self._tasks[task] for task in tasks]
        if self._needs_encoder:
            check_encoder()
        if not study.engine.url and not study.engine.random_weights:
            download(study.model, study.revision)
        self._workspaces.prepare(chosen)
        images = self._workspaces.check(chosen)
        indexed = self._find_preloads(chosen if self._needs_encoder else [])
        return {
            "model_revision": revision_of(study.model, study.revision),
            "images": images,
            "preloads": {preload.task: preload.sha256 for preload in indexed},
            "index_s": sum(preload.build_s for preload in indexed),
        }

    def prepare_grading(self, tasks: Sequence[str]) -> None:
        """Fetch only what the tasks' tests need, for grading a finished run without its model."""
        self._workspaces.prepare([self._tasks[task] for task in tasks])

    def take_over(self, folder: Path) -> None:
        """Remove the workspaces and containers that a crashed run in this folder left behind."""
        self._workspaces.take_over(folder, list(self._tasks.values()))

    def preloads(self, tasks: Sequence[str], store: Store) -> dict[str, Preload]:
        """Return the tasks' preloads, and find and record those that are missing.

        Those in the record stand, so that every arm gets the same bytes, whenever it runs.
        """
        stored = {line.task: line for line in store.read(Preload)}
        missing = [self._tasks[task] for task in tasks if task not in stored]
        found = self._find_preloads(missing)
        store.commit(*found)
        return stored | {line.task: line for line in found}

    def _find_preloads(self, tasks: Sequence[Task]) -> list[Preload]:
        """Find the preloads. A subclass may add to them before they are recorded."""
        return find_preloads(self._study, tasks, self._workspaces.owner)

    @contextmanager
    def work(self, task: str, conversations: Conversations) -> Iterator[Work]:
        """Yield an attempt at the task, in a new workspace that is removed afterwards.

        A `member` is an attempt that shares its first steps with other arms. Its workspace is
        wrapped so that only one of them runs those commands.
        """
        with self._workspaces.open(self._tasks[task]) as workspace:
            member = conversations.sender.member
            used = SharedWorkspace(workspace, member) if member else workspace
            yield AgentWork(self._agent, self._tasks[task], used, conversations)

    def grade(self, store: Store) -> list[Grade]:
        """Grade each patch that has no grade yet.

        It returns the new verdicts, and also brings the files for SWE-bench's harness up to date.
        """
        with self._grading:
            attempts = [line for line in read_attempts(store.folder) if line.valid and line.patch]
            self._write_predictions(store, attempts)
            graded = {(line.task, line.patch) for line in store.read(Grade)}
            submitted = {(attempt.task, str(attempt.patch)) for attempt in attempts}
            verdicts = []
            for task, patch in sorted(submitted - graded):
                verdicts += self.grade_one(store, task, patch)
            return verdicts

    def grade_one(self, store: Store, task: str, patch: str) -> list[Grade]:
        """Grade the patch with this hash, record the verdict, and return it in a list.

        The list is empty if the study does not grade, or if the machine disturbed the grading.
        """
        if not self._study.tasks.grade:
            return []
        try:
            verdict = self._judge(store, self._tasks[task], patch)
        except Disturbed as fault:  # it is tried again after the next block
            say(f"{task} is not graded yet: {fault}")
            return []
        if verdict.patch != patch:
            raise BadInput(f"{store.folder / patch_file(patch)} was changed after the run.")
        store.commit(verdict)
        return [verdict]

    def _judge(self, store: Store, task: Task, patch: str) -> Grade:
        """Run the task's tests on the patch in a new workspace, and save their log."""
        open_workspace = partial(self._workspaces.open, task, grading=True)
        verdict, log = grade(
            task, patch_text(store, patch), open_workspace, self._study.tasks.test_timeout_s
        )
        store.save(f"test-logs/{safe_name(task.instance_id)}.{patch}.log", log)
        return verdict

    def _write_predictions(self, store: Store, attempts: Sequence[Attempt]) -> None:
        """Write the patches for SWE-bench's harness, in a file for each arm, repeat and load."""
        files = defaultdict(list)
        for attempt in attempts:
            name = f"{safe_name(attempt.arm)}.{attempt.repeat}"
            if attempt.load != ALONE:
                name += f".rho-{attempt.rho:g}.agents-{attempt.concurrency}"
            files[name].append((attempt.task, str(attempt.patch)))
        for name, patches in files.items():
            _write_predictions_file(store, name, patches)


def patch_text(store: Store, patch: str) -> str:
    """Return the patch with this hash. It is read as bytes, to keep its line ends as they are."""
    return (store.folder / patch_file(patch)).read_bytes().decode()


def _write_predictions_file(store: Store, name: str, patches: list[tuple[str, str]]) -> None:
    """Write one file from pairs of a task and a patch's hash, unless it is up to date."""
    # The official harness reuses verdicts by this name, so the name changes with any patch.
    model = f"{name}.{digest(sorted(patches))}"
    rows = (
        {
            "instance_id": task,
            "model_name_or_path": model,
            "model_patch": patch_text(store, patch),
        }
        for task, patch in patches
    )
    text = "".join(json.dumps(row) + "\n" for row in rows)
    path = f"predictions/{name}.jsonl"
    if not (store.folder / path).exists() or (store.folder / path).read_text() != text:
        store.save(path, text)
