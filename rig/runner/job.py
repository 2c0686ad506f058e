"""Takes a study from its settings to a finished folder."""

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from rig.errors import BadInput, RigError
from rig.files import digest, read_text
from rig.policies.eager import eager
from rig.policies.spec import load_policy
from rig.record.claim import claim
from rig.record.memory import MemoryWriter
from rig.record.reader import read_attempts
from rig.record.schema import ArmEntry, Manifest
from rig.record.writer import Writer
from rig.results import Results, load
from rig.runner.attempt import Arm
from rig.runner.bench import Bench
from rig.runner.checklist import Checklist
from rig.runner.deadline import Deadline, TimeUp
from rig.runner.loop import Loop
from rig.runner.machine import check_disk
from rig.runner.plan import PlannedBlock, count_shards, plan_blocks
from rig.runner.progress import Progress, say
from rig.runner.workload import Workload
from rig.stats.prices import load_prices
from rig.stats.profile import load_profile
from rig.study import ArmSettings, Study


class Incomplete(RigError):
    """The run ended, but faults left some attempts unmeasured."""

    def __init__(self, missing: int, results: Results) -> None:
        super().__init__(f"faults left {missing} attempts unmeasured. Run again to try them again.")
        self.results = results


class Job:
    """A study, the work that it measures, and the tasks that this invocation is to do."""

    def __init__(self, name: str, study: Study, workload: Workload, tasks: Sequence[str]) -> None:
        self.name = name
        self.study = study
        self.workload = workload
        self.tasks = tasks
        self._prices = load_prices(study.prices) if study.prices else None
        self._profile = load_profile(study.profile) if study.profile else None
        ratio = basis.ratio if (basis := self._prices or self._profile) else None
        agents = max(study.protocol.concurrency)
        if agents > (fewest := min(len(block.tasks) for block in self.blocks())):
            raise BadInput(
                f"{agents} attempts cannot run at once in a block of {fewest}. Lower the "
                "concurrency, or give more tasks or fewer protocol.shards."
            )
        self._policies = {arm.name: load_policy(arm.policy, ratio) for arm in study.arms}

    def blocks(self, folder: Path | None = None) -> list[PlannedBlock]:
        """The plan, less what `folder` already holds."""
        done = {a.key for a in read_attempts(folder) if a.valid} if folder else set()
        return plan_blocks(self.study, len(self.workload.tasks), self.tasks, done)

    def describe(self) -> dict[str, Any]:
        blocks = self.blocks()
        return {
            "source": self.workload.source,
            "model": self.study.model,
            "engine": self.study.engine.kind,
            "tasks": list(self.tasks),
            "arms": [arm.name for arm in self.study.arms],
            "attempts": sum(len(block.tasks) for block in blocks),
            "blocks": [vars(block) | {"tasks": len(block.tasks)} for block in blocks],
        }

    def finish(self, out: str | Path | None, until_s: float | None = None) -> Results:
        baseline = self.study.arms[0].name
        if self.workload.source == "predicted" and not out:
            memory = MemoryWriter(self._manifest())
            self._measure(memory, Checklist(stop_at_failure=True, say=say), Deadline(None))
            return Results(memory.record(), baseline)
        folder = Path(out) if out else Path("runs", self.name)
        missing = self.fill(folder, until_s)
        results = load(folder, baseline=baseline)
        results.write_html(folder / "report.html")
        if missing:
            raise Incomplete(missing, results)
        return results

    def fill(self, folder: Path, until_s: float | None = None) -> int:
        """Do what the folder lacks, and give the number of attempts that faults left undone."""
        checks, deadline = Checklist(stop_at_failure=True, say=say), Deadline(until_s)
        self._check(checks, folder)
        with Writer(folder) as writer:
            claim(writer, self._manifest())
            self.workload.take_over(folder)
            try:
                with deadline.enforced():
                    try:
                        self._measure(writer, checks, deadline)
                    except TimeUp:
                        if deadline.allows(0):  # stopped early, to start nothing that would not end
                            self.workload.settle(writer)
                        raise
                    self.workload.settle(writer)
            except TimeUp:
                say("Stopped in time for --until. The same command goes on from here.")
                return 0
        return sum(len(block.tasks) for block in self.blocks(folder))

    def examine(self, checks: Checklist) -> None:
        """Do all that `run` does before its first block, in a folder that is thrown away."""
        self._check(checks, Path("runs"))
        with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:

            def start() -> str:
                writer = stack.enter_context(Writer(Path(folder)))
                bench = stack.enter_context(Bench(self.study, self.workload, writer, checks))
                return str(bench.start().conditions["engine"])

            checks.do("engine", start)

    def _check(self, checks: Checklist, folder: Path) -> None:
        checks.do("disk", lambda: check_disk(folder))
        self.workload.check(self.tasks, checks)

    def _measure(self, writer: Writer, checks: Checklist, deadline: Deadline) -> None:
        if not (blocks := self.blocks(writer.folder if writer.keeps_files else None)):
            return
        preloaded = {arm.name for arm in self.study.arms if self.study.preloads(arm)}
        wanted = {task for block in blocks if block.arm in preloaded for task in block.tasks}
        preloads = self.workload.preloads(sorted(wanted), writer, say) if wanted else {}
        arms = {
            name: Arm(policy, preloads if name in preloaded else {})
            for name, policy in self._policies.items()
        }
        if self.workload.source != "predicted":
            say(f"Starting {self.study.model}; the record goes to {writer.folder}.")
        with (
            Progress(self.workload.source, (b.arm for b in blocks for _ in b.tasks)) as progress,
            Bench(self.study, self.workload, writer, checks) as bench,
        ):
            Loop(bench, arms, progress, deadline).run(blocks)

    def _manifest(self) -> Manifest:
        study = self.study
        fingerprinted = study.result_settings() | {"tasks": self.workload.fingerprint()}
        if study.chat_template:
            fingerprinted["chat_template"] = digest(read_text(study.chat_template))
        return Manifest(
            name=self.name,
            source=self.workload.source,
            study=study.model_dump(mode="json"),
            fingerprint=digest(fingerprinted),
            fingerprinted=fingerprinted,
            arms=[self._entry(arm) for arm in study.arms],
            tasks=self.workload.tasks,
            repeats=study.protocol.repeats,
            shards=count_shards(study, len(self.workload.tasks)),
            loads=study.protocol.loads,
            profile=self._profile.model_dump() if self._profile else None,
            prices=self._prices.model_dump() if self._prices else None,
        )

    def _entry(self, arm: ArmSettings) -> ArmEntry:
        policy = self._policies[arm.name]
        return ArmEntry(
            name=arm.name,
            policy=arm.policy,
            settings=policy.settings,
            fingerprint=digest([policy.fingerprint, self.study.preloads(arm)]),
            edits=any(link.function is not eager for link in policy.links),
        )
