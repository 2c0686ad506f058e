"""Takes a study from its settings to a finished folder, or to a record in memory.

An arm is a policy under test. A block is one arm's attempts at a shard, which is a part of the
tasks. The fast design first makes many attempts at once, and then replays a sample alone to time
it.

A load is the chance ρ that a call keeps its cache, the number of agents at once, and the cache's
size. A preload is retrieved code that an arm adds to a task's message. A profile is a model of a
card's time and energy.
"""

import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain, groupby
from pathlib import Path
from typing import Any

from rig.core.checklist import Checklist
from rig.core.cores import on_cores
from rig.core.errors import BadInput
from rig.core.files import read_text
from rig.core.ids import digest
from rig.core.messages import Exchange
from rig.core.price import Price
from rig.core.terminal import say
from rig.measure.cards.estimate import profile_for
from rig.measure.engines import engine_for
from rig.measure.loop.attempts import PreparedArm
from rig.measure.loop.blocks import Loop
from rig.measure.loop.concurrent_phase import ConcurrentPhase
from rig.measure.loop.crashes import Crashes
from rig.measure.loop.deadline import Deadline, TimeUp
from rig.measure.loop.devices import Todo, cards_of, on_each
from rig.measure.loop.fast_schedule import FastSchedule
from rig.measure.loop.metered_session import MeteredSession
from rig.measure.loop.plan import PlannedBlock, in_rounds, plan_blocks
from rig.measure.loop.progress import Progress
from rig.measure.loop.replays import Replays
from rig.measure.loop.session import Session
from rig.measure.loop.simulated_session import SimulatedSession
from rig.measure.machine import check_card, check_disk
from rig.measure.meters.placement import Placement
from rig.measure.workload import Workload
from rig.policies.masking import eager
from rig.policies.spec import FUNCTIONS, load_policy
from rig.policies.via import via
from rig.record.folder import RunFolder
from rig.record.prices import price_for_policy, prices_of
from rig.record.profile import Profile
from rig.record.reader import Record, read_attempts, read_manifest
from rig.record.resume import continued
from rig.record.schema import (
    FORMAT,
    MANIFEST,
    PACKED_FORMAT,
    TEMPLATE_FILE,
    UNCACHED,
    VERSION,
    ArmEntry,
    Attempt,
    Line,
    Manifest,
)
from rig.record.store import MemoryStore, Store, record_of
from rig.settings.study import ArmSettings, EngineSettings, Load, Study, count_shards

PACK_ABOVE = 500  # attempts of a prediction, whose trajectories would be mostly copies
SPREAD_ABOVE = 200  # attempts, which repay the start of further processes


class Job:
    """A study, the work that it measures, and the tasks that this invocation is to do."""

    def __init__(self, name: str, study: Study, workload: Workload, tasks: Sequence[str]) -> None:
        self.name = name
        self.study = study
        self.workload = workload
        self.tasks = tasks
        self.afterwards: Callable[[Any, Store], None] | None = None
        """More to do with the engine's session, once the attempts are made."""
        self.cards = {"": study}
        """The study on each card or group of cards, by its name."""
        self.between_blocks: Callable[[], None] = lambda: None
        self.began = False
        """Whether it has taken a folder for its own."""
        engine_for(study)  # This refuses a study that its engine cannot run.
        self._session_type = SimulatedSession if workload.kind.is_predicted else MeteredSession
        self._prices = prices_of(study)
        # In a run that measures, a card's estimate stands apart, and changes no figure.
        uses_profile = bool(study.profile) or workload.kind.is_predicted
        self.profile = profile_for(study) if uses_profile else None
        self._estimate = _separate_estimate(study, uses_profile)

        cost_basis = self._prices or self.profile
        ratio = cost_basis.ratio if cost_basis else None
        self._token_prices = price_for_policy(self._prices, None, None)
        if self.profile and not self._prices:
            self._token_prices = Price(read=self.profile.ratio)
        expiry_s = study.engine.hosted.expiry_s if study.engine.hosted else None
        self._check_concurrency()
        for arm in study.arms:
            workload.agent_version(arm)  # This refuses an agent that cannot do the work.
        self._policies = {arm.name: load_policy(arm.policy, ratio, expiry_s) for arm in study.arms}

    def _check_concurrency(self) -> None:
        """Refuse a study in which a block has too few tasks to run as many at once as it asks."""
        agents = max(self.study.protocol.concurrency)
        fewest_tasks = min(len(block.tasks) for block in self.blocks())
        if agents > fewest_tasks:
            raise BadInput(
                f"{agents} attempts cannot run at once in a block of {fewest_tasks}. Lower the "
                "concurrency, or give more tasks or fewer protocol.shards."
            )

    def blocks(self, folder: Path | None = None) -> list[PlannedBlock]:
        """Return the planned blocks, less the attempts that `folder` already holds."""
        attempts = read_attempts(folder) if folder else ()
        done = {attempt.key for attempt in attempts if attempt.valid}
        return plan_blocks(self.study, len(self.workload.tasks), self.tasks, done)

    def describe(self) -> dict[str, Any]:
        """Return the whole plan as JSON-like data.

        It is the core of the plan that is shown without running the study.
        """
        blocks = self.blocks()
        return {
            "source": self.workload.kind.source,
            "model": self.study.model,
            "engine": self.study.engine.kind,
            "tasks": list(self.tasks),
            "arms": [arm.name for arm in self.study.arms],
            "attempts": _count_attempts(blocks),
            "blocks": [vars(block) | {"tasks": len(block.tasks)} for block in blocks],
        }

    @property
    def can_be_spread(self) -> bool:
        """Whether the job can be spread over several processes.

        It cannot with a user's policy, which may print or keep files, or `via`, which has a port.
        """
        for policy in self._policies.values():
            for link in policy.links:
                if link.function not in FUNCTIONS or link.function is via:
                    return False
        return True

    def in_memory(
        self, only: Load | None = None, exchanges: dict[str, Sequence[Exchange]] | None = None
    ) -> Record:
        """Run the job without a folder, under every load or `only` one, and return its record.

        If `exchanges` is given, the store fills it, so the job must stay in this process.

        This is for predictions that nobody asked to keep, such as the steps of a search for
        capacity.
        """
        blocks = self.blocks()
        if only is not None:
            blocks = [
                block for block in blocks if (block.rho, block.concurrency, block.blocks) == only
            ]
        shards = [list(group) for _, group in groupby(blocks, lambda block: block.shard)]

        def predict(some_shards: Sequence[list[PlannedBlock]]) -> list[Line]:
            """Run these shards and return their lines, which another process can send back."""
            store = MemoryStore(exchanges)
            planned = list(chain.from_iterable(some_shards))
            # A search asks for one load after another, and gives the warnings once, at its end.
            checks = Checklist(stop_at_failure=True, quiet=only is not None)
            self._measure(planned, store, checks, Deadline(None))
            return store.lines

        is_large = _count_attempts(blocks) > SPREAD_ABOVE
        spread = is_large and self.can_be_spread and exchanges is None
        manifest = self._manifest()
        lines = on_cores(predict, shards) if spread else predict(shards)
        return record_of(manifest, lines)

    def fill(self, folder: Path, until_s: float | None = None) -> int:
        """Do what the folder lacks, and return the number of attempts that faults left undone.

        It writes the manifest and the record there, and raises BadInput if the folder holds another
        study or was measured on another set-up. A stop at the timestamp `until_s` is no fault, so
        the result is then 0.
        """
        checks = Checklist(stop_at_failure=True)
        deadline = Deadline(until_s)
        self._check(checks, folder)
        manifest = self._manifest()
        with RunFolder(folder, packed=manifest.format == PACKED_FORMAT) as store:
            self._save_set_up(store, self._resumed_manifest(folder, manifest))
            self.began = True
            self.workload.take_over(folder)
            try:
                with deadline.enforced():
                    self._measure_and_grade(self.blocks(folder), store, checks, deadline)
            except TimeUp:
                say("Stopped in time for --until. The same command goes on from here.")
                return 0
            finally:
                if self.study.protocol.design == "fast" or len(self.cards) > 1:
                    # A stop does not wait for every thread, so workspaces may be left behind.
                    self.workload.take_over(folder)
        schedule = self._fast_schedule(folder)
        return schedule.left() if schedule else _count_attempts(self.blocks(folder))

    def _save_set_up(self, store: RunFolder, manifest: Manifest) -> None:
        """Save the manifest, the policies' source files, and the study's own chat template.

        Reports are made from the folder, and the user's own files may change after the run.
        """
        store.save(MANIFEST, manifest.model_dump_json(indent=2))
        for arm in self.study.arms:
            links = self._policies[arm.name].links
            store.save_sources(self._entry(arm), [link.files for link in links])
        if self.study.chat_template:
            store.save(TEMPLATE_FILE, read_text(self.study.chat_template))

    def _measure_and_grade(
        self, blocks: list[PlannedBlock], store: Store, checks: Checklist, deadline: Deadline
    ) -> None:
        """Run the blocks, and then grade the patches that still lack a verdict."""
        try:
            self._measure(blocks, store, checks, deadline)
        except TimeUp:
            # The loop stops early, to start nothing that would not end. Grading can use that time.
            if deadline.allows(0):
                self.workload.grade(store)
            raise
        self.workload.grade(store)

    def _fast_schedule(self, folder: Path) -> FastSchedule | None:
        """Return what is left to do in the folder, or None unless the design is the fast one."""
        if self.study.protocol.design != "fast":
            return None
        all_tasks = [task.id for task in self.workload.tasks]
        return FastSchedule(self.study, all_tasks, self.tasks, folder)

    def _resumed_manifest(self, folder: Path, wanted: Manifest) -> Manifest:
        """Return the manifest to go on with, in which tasks keep their names from the folder."""
        manifest = continued(folder, wanted)
        if any(read_attempts(folder)):
            before = self.workload.tasks
            self.workload.keep_names(read_manifest(folder).tasks)
            if self.workload.tasks is not before:
                manifest.tasks = self.workload.tasks
                self.tasks = [task.id for task in manifest.tasks]
        return manifest

    def examine(self, checks: Checklist, start_engine: bool) -> None:
        """Do all that `run` does before its first block, in a folder that is thrown away.

        `rig doctor` uses this to find what would stop a run. It also switches to each arm without
        prefix caching, which may take a restart that fails.
        """
        self._check(checks, Path("runs"))
        if not start_engine:
            return
        with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:

            def start() -> str:
                """Start the engine, switch to each uncached arm, and return the engine's name."""
                store = stack.enter_context(RunFolder(Path(folder)))
                session = stack.enter_context(
                    self._session_type(self.study, self.workload, store, checks)
                )
                engine = session.start().conditions["engine"]
                for arm in self.study.uncached_arms:
                    session.switch_to(arm)
                return str(engine)

            checks.do("engine", start)

    def _check(self, checks: Checklist, folder: Path) -> None:
        """Check the disk's room and the workload's needs, so that no engine is started in vain.

        A failure raises or is only noted, as `checks` is set to do.
        """
        checks.do("disk", lambda: check_disk(folder))
        self.workload.check(self.tasks, checks)

    def _measure(
        self, blocks: list[PlannedBlock], store: Store, checks: Checklist, deadline: Deadline
    ) -> None:
        """Run the blocks, or what the fast design has left, with an engine on each card."""
        schedule = self._fast_schedule(store.folder)
        attempts_left = schedule.left() if schedule else _count_attempts(blocks)
        if not attempts_left and not self.afterwards:
            return
        if schedule:
            # A replay is charged its preload too, so the finished attempts need theirs.
            blocks = self.blocks()
        several_cards = len(self.cards) > 1
        if not self.workload.kind.is_predicted and not several_cards:
            (study,) = self.cards.values()
            _check_card_of(study, checks)
        arms = self._prepare_arms(blocks, store)
        earlier = read_attempts(store.folder) if isinstance(store, RunFolder) else ()
        crashes = Crashes(self.study.protocol.max_tries, earlier)
        if not self.workload.kind.is_predicted:
            say(f"Starting {self.study.model}; the results go to {store.folder}.")
        arms_to_run = schedule.to_attempt() if schedule else _arm_of_each_attempt(blocks)
        begun = cards_of(store.folder, Attempt) if several_cards else {}
        progress = Progress(self.workload, arms_to_run)
        rounds = Todo(in_rounds(blocks, begun))
        sessions: list[Session] = []
        working_cards = set(self.cards)

        def work(card: str) -> None:
            """Run one card's engine. Once that ends, the others may take the rounds begun on it."""
            try:
                with self._new_session(card, store, checks) as session:
                    sessions.append(session)
                    loop = Loop(
                        study=self.cards[card],
                        workload=self.workload,
                        session=session,
                        store=store,
                        progress=progress,
                        arms=arms,
                        deadline=deadline,
                        crashes=crashes,
                        between_blocks=self.between_blocks,
                        other_cards=lambda: working_cards - {card},
                    )
                    self._run_loop(loop, schedule, rounds)
            finally:
                working_cards.remove(card)

        def stop() -> None:
            """End the work of every card's thread, after Ctrl-C or a fault that ends the run."""
            deadline.pass_now()
            for session in sessions:
                session.engine.stop()  # This ends the calls that its card's thread waits for.

        with progress:
            on_each(list(self.cards), work, stop)

    def _prepare_arms(self, blocks: list[PlannedBlock], store: Store) -> dict[str, PreparedArm]:
        """Return each arm by its name, with the preloads that it needs for these blocks."""
        preloaded_arms = {arm.name for arm in self.study.arms if self.study.preloads(arm)}
        tasks = {task for block in blocks if block.arm in preloaded_arms for task in block.tasks}
        preloads = self.workload.preloads(sorted(tasks), store) if tasks else {}
        return {
            arm.name: PreparedArm(
                self._policies[arm.name],
                self._entry(arm).fingerprint,
                preloads if arm.name in preloaded_arms else {},
                self._token_prices,
            )
            for arm in self.study.arms
        }

    def _new_session(self, card: str, store: Store, checks: Checklist) -> Session:
        """Return a card's session. Among several, each card is checked on a list of its own."""
        study = self.cards[card]
        if len(self.cards) > 1:
            checks = Checklist(stop_at_failure=True)
            _check_card_of(study, checks)
        return self._session_type(study, self.workload, store, checks, card)

    def _run_loop(
        self, loop: Loop, schedule: FastSchedule | None, rounds: Todo[list[PlannedBlock]]
    ) -> None:
        """Start one card's engine, and do that card's share of the work."""
        loop.start()
        if schedule:
            self._both_halves(loop, schedule)
        else:
            loop.run(rounds)
        if self.afterwards:
            self.afterwards(loop.session, loop.store)

    def _both_halves(self, loop: Loop, schedule: FastSchedule) -> None:
        """Run the fast design: attempts at once, and then timed replays of a sample of them."""
        ConcurrentPhase(loop, schedule).run()
        self.workload.grade(loop.store)
        rounds = schedule.rounds()
        # A replay sends prompts that the arm's policy has already edited.
        no_edits = load_policy("eager")
        loop.progress.expect(_arm_of_each_attempt(schedule.to_time()), schedule.decided)
        arms = {name: replace(arm, policy=no_edits) for name, arm in loop.arms.items()}
        replays = Replays(schedule.attempts, loop.store.folder)
        replace(loop, workload=replays, arms=arms).run(rounds)

    def _manifest(self) -> Manifest:
        """Return the run's manifest. Its fingerprint covers the settings that affect results."""
        study = self.study
        fingerprinted = study.result_settings() | {"tasks": self.workload.fingerprint()}
        if study.chat_template:
            fingerprinted["chat_template"] = digest(read_text(study.chat_template))
        attempts = len(self.tasks) * len(study.arms) * len(study.protocol.loads)
        packed = self.workload.kind.is_predicted and attempts > PACK_ABOVE
        return Manifest(
            format=PACKED_FORMAT if packed else FORMAT,
            version=VERSION,
            name=self.name,
            source=self.workload.kind.source,
            study=study.model_dump(mode="json"),
            fingerprint=digest(fingerprinted),
            fingerprinted=fingerprinted,
            arms=[self._entry(arm) for arm in study.arms],
            tasks=self.workload.tasks,
            repeats=study.protocol.repeats,
            shards=count_shards(study, len(self.workload.tasks)),
            loads=study.protocol.loads,
            profile=self.profile.model_dump() if self.profile else None,
            estimate=self._estimate.model_dump() if self._estimate else None,
            prices=self._prices.model_dump() if self._prices else None,
        )

    def _entry(self, arm: ArmSettings) -> ArmEntry:
        """Return an arm's entry in the manifest. Arms with one fingerprint behave alike.

        The fingerprint covers prices only for a policy whose prompts may depend on them.
        """
        policy = self._policies[arm.name]
        uncached = UNCACHED if arm.name in self.study.uncached_arms else ""
        identity = [policy.fingerprint, self.study.preloads(arm)]
        if policy.goes_by_prices:
            if self._prices and self._prices.listed:
                # Listed prices go by each call's own model.
                identity.append(digest(self._prices.listed))
            else:
                identity.append(digest(policy.prices_that_matter(self._token_prices)))
        agent_version = self.workload.agent_version(arm)
        if agent_version:
            identity.append(digest([arm.agent, arm.agent_settings, agent_version]))
        return ArmEntry(
            name=arm.name,
            agent=arm.agent,
            agent_settings=arm.agent_settings,
            agent_version=agent_version,
            policy=arm.policy,
            settings=policy.settings,
            fingerprint=digest(identity) + uncached,
            versions=policy.versions,
            edits=any(link.function is not eager for link in policy.links),
        )


def _separate_estimate(study: Study, uses_profile: bool) -> Profile | None:
    """Return the estimate that is shown beside the run's own figures, if the study asks for one.

    `also_estimate` names another model and card. Otherwise it is for the study's `card`, unless the
    run's own figures come from a profile already.
    """
    if other := study.also_estimate:
        engine = EngineSettings(args=[])
        return profile_for(Study(model=other.model, card=other.card, engine=engine))
    if study.card and not uses_profile:
        engine = EngineSettings(args=study.engine.args)
        return profile_for(Study(model=study.model, card=study.card, engine=engine))
    return None


def _check_card_of(study: Study, checks: Checklist) -> None:
    """Check the cards that this study's engine may use, before time is spent on starting it."""
    check_card(study, Placement(study.meters.gpus).candidates, checks)


def _count_attempts(blocks: Sequence[PlannedBlock]) -> int:
    return sum(len(block.tasks) for block in blocks)


def _arm_of_each_attempt(blocks: Sequence[PlannedBlock]) -> list[str]:
    """Return an arm's name for each attempt, which is how `Progress` is told what is left."""
    return [block.arm for block in blocks for _ in block.tasks]
