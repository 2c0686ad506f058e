"""Takes a study from its settings to a finished folder."""

from collections.abc import Sequence
from pathlib import Path

from rig.files import digest, read_text
from rig.policies.eager import eager
from rig.policies.spec import load_policy
from rig.record.claim import claim
from rig.record.reader import read_lines
from rig.record.schema import ArmEntry, Attempt, Manifest
from rig.record.writer import Writer
from rig.runner.bench import Bench
from rig.runner.loop import Loop
from rig.runner.plan import PlannedBlock, plan_blocks
from rig.runner.progress import Progress
from rig.runner.workload import Workload
from rig.study import Study


class Job:
    """A study, the work that it measures, and the tasks that this invocation is to do."""

    def __init__(self, name: str, study: Study, workload: Workload, tasks: Sequence[str]) -> None:
        self.name = name
        self.study = study
        self.workload = workload
        self.tasks = tasks
        self._policies = {arm.name: load_policy(arm.policy) for arm in study.arms}

    def run(self, folder: Path) -> int:
        """Do what the folder still lacks, and give the number of attempts left undone."""
        self.workload.check()
        with Writer(folder) as writer:
            claim(writer, self._manifest())
            if blocks := self._blocks_left(folder):
                arms = (block.arm for block in blocks for _ in block.tasks)
                with Progress(self.workload.source, arms) as progress:
                    progress.say(f"Starting {self.study.model}; the record goes to {folder}.")
                    with Bench(self.study, self.workload, writer) as bench:
                        Loop(bench, self._policies, progress).run(blocks)
            self.workload.settle(writer)
            return sum(len(block.tasks) for block in self._blocks_left(folder))

    def _blocks_left(self, folder: Path) -> list[PlannedBlock]:
        done = {attempt.key for attempt in read_lines(folder, Attempt) if attempt.valid}
        return plan_blocks(self.study, self.tasks, done)

    def _manifest(self) -> Manifest:
        study = self.study
        fingerprinted = study.result_settings() | {"tasks": self.workload.fingerprint()}
        if study.chat_template:
            fingerprinted["chat_template"] = digest(read_text(study.chat_template))
        arms = [
            ArmEntry(
                name=arm.name,
                policy=arm.policy,
                settings=(policy := self._policies[arm.name]).settings,
                fingerprint=policy.fingerprint,
                edits=policy.function is not eager,
            )
            for arm in study.arms
        ]
        return Manifest(
            name=self.name,
            source=self.workload.source,
            study=study.model_dump(mode="json"),
            fingerprint=digest(fingerprinted),
            fingerprinted=fingerprinted,
            arms=arms,
            tasks=self.workload.tasks,
        )
