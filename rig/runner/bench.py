"""An engine that is up and checked, with its meters."""

import time
from contextlib import suppress
from typing import Self

from rig.engines import make_engine
from rig.engines.base import EngineFacts, EngineFault
from rig.errors import RigError
from rig.hub import revision_of
from rig.meters.calls import Caller, new_id
from rig.meters.clock import now_s
from rig.meters.forgetting import Facts
from rig.meters.nvml import Card
from rig.meters.placement import Placement
from rig.meters.watch import Watch, strangers
from rig.meters.window import Window
from rig.policies.history import Message, Tools
from rig.record.schema import Start
from rig.record.writer import Writer
from rig.runner.checklist import Checklist
from rig.runner.host import describe_host
from rig.runner.machine import check_memory
from rig.runner.probes import CacheProbe, check_attention, check_template, check_tool_calls
from rig.runner.workload import Workload
from rig.study import Study
from rig.tokens.tokenizer import Tokenizer

LISTEN_S = 0.5  # how long an attached server must be quiet


class Bench:
    def __init__(self, study: Study, workload: Workload, writer: Writer, checks: Checklist) -> None:
        self.study = study
        self.workload = workload
        self.writer = writer
        self._checks = checks
        self.simulated = study.engine.kind == "simulated"
        self._placement = Placement(study.meters.gpus, wanted=not self.simulated)
        checks.do("GPU memory", lambda: check_memory(study, self._placement.candidates))
        self.tokenizer = Tokenizer(study)
        self.tokenizer.load()
        self._warm: dict[str, Tokenizer] = {}
        self.facts: dict[str, Facts] = {}
        # An attached server renders a live model's prompts, with a template that may not be ours.
        self._their_template = bool(study.engine.url) and workload.source == "measured"
        if not self._their_template:
            workload.check_template(self.tokenizer, checks)
        self.engine = make_engine(study, self.tokenizer, writer.folder / "engine.log")
        self.cards: list[Card] = []
        self.why_no_energy = ""
        self.needs_reset = False
        self.block_size = 1
        self._tenants: dict[Card, set[int]] = {}
        self._restarts = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.engine.stop()

    def start(self) -> Start:
        facts = self.engine.start()
        self.block_size = facts.block_size or 1
        self.cards, self.why_no_energy = self._placement.cards(facts.gpu_uuids, facts.pids)
        self._tenants = {card: self._placement.tenants(card, facts.pids) for card in self.cards}
        patience_s = self.study.protocol.patience_s if self._restarts else 0
        self._checks.do("attention", lambda: check_attention(self.tokenizer, facts, self.simulated))
        if not self.simulated and self._checks.do(
            "other work", lambda: self.wait_for_quiet(patience_s, LISTEN_S)
        ):
            self._probe(facts)
        notes = (
            [] if not self.why_no_energy else [f"Energy was not measured: {self.why_no_energy}."]
        )
        if self.study.engine.url and self.engine.traffic() is None:
            notes.append("The server gives no counters, so other clients could not be detected.")
        conditions = {
            "model_revision": revision_of(self.study.model, self.study.revision),
            "tokenizer": self.tokenizer.fingerprint,
            "gpus": [card.name for card in self.cards],
        }
        gpus = {card.uuid: card.describe() for card in self.cards}
        return Start(
            start=new_id(),
            start_s=now_s(),
            conditions=facts.conditions | conditions,
            details=(describe_host() if self.writer.keeps_files else {})
            | facts.details
            | self.workload.details
            | {"gpus": gpus},
            notes=facts.notes + self.workload.notes + notes,
            warnings=self.workload.warnings
            + [found.detail for found in self._checks.findings if found.status == "warning"],
        )

    def _probe(self, facts: EngineFacts) -> None:
        check, caller = self._checks.do, self.caller()
        cache = CacheProbe(self.study, caller, self.tokenizer, facts)
        if check("cached tokens", cache.reports) and check("a repeat", cache.repeats):
            check("isolation", cache.isolates)
        self.needs_reset = cache.needs_reset
        check("tool calls", lambda: check_tool_calls(self.study, caller, self.workload.tools))
        if self._their_template:
            check("chat template", lambda: check_template(self._as_served, self.workload.tools))

    def _as_served(self, messages: list[Message], tools: Tools) -> str:
        theirs = self.engine.prompt_text(messages, tools)
        return theirs or self.tokenizer.template.render(messages, tools)

    def tokenizer_for(self, task: str) -> Tokenizer:
        """Where time counts, no arm may profit from text that was tokenized for another."""
        if (tokenizer := self._warm.get(task)) is None:
            self.workload.warm(task, tokenizer := self.tokenizer.fresh())
            if self.simulated:
                if max(self.study.protocol.concurrency) == 1:  # each task is then done in one go
                    self._warm.clear()
                    self.facts.clear()
                self._warm[task] = tokenizer
        return tokenizer

    def restart(self, fault: EngineFault) -> Start:
        """Start a launched engine anew, or wait for an attached one, unless it keeps failing."""
        while self._restarts < self.study.protocol.max_restarts:
            self._restarts += 1
            self.engine.stop()
            deadline = now_s() + (self.study.engine.reconnect_s if self.study.engine.url else 0)
            while now_s() < deadline:
                with suppress(EngineFault):
                    self.engine.start()
                    break
                time.sleep(0.5)
            try:
                return self.start()
            except EngineFault as again:
                if self.study.engine.url:
                    raise
                fault = again
        raise EngineFault(f"giving up after {self._restarts} restarts: {fault}")

    def wait_for_quiet(self, patience_s: float, listen_s: float = 0) -> str:
        """Add no load, and reset no cache, while someone else is using the engine or its cards."""
        deadline = now_s() + patience_s
        while other := self._other_work(listen_s):
            if now_s() >= deadline:
                raise RigError(other)
            listen_s = LISTEN_S
            time.sleep(listen_s)
        return "none found"

    def _other_work(self, listen_s: float) -> str | None:
        if pids := strangers(self._tenants):
            return f"process {min(pids)} computes on the GPU, and would be metered too. End it."
        if self.study.engine.allow_other_traffic or not (before := self.engine.traffic()):
            return None
        time.sleep(listen_s)
        after = self.engine.traffic() or before
        grew = (
            after.prompt_tokens + after.output_tokens > before.prompt_tokens + before.output_tokens
        )
        if before.busy or after.busy or grew:
            return (
                "the server has other traffic, so the rig will neither reset its cache nor add "
                "load. To measure beside that traffic, without resets and with its effect in the "
                "figures, set engine.allow_other_traffic=true."
            )
        return None

    def caller(
        self, block: str | None = None, arm: str | None = None, task: str | None = None
    ) -> Caller:
        """For a new attempt at `task`; without one, for set-up requests."""
        attempt_id = new_id() if task else None
        source = self.workload.source
        return Caller(self.engine, self.writer.append, source, block, arm, task, attempt_id)

    def window(self) -> Window:
        return Window(self.cards, self.study.meters.interval_s, self.writer.append)

    def watch(self) -> Watch:
        return Watch(self.engine, self._tenants, self.study.meters.interval_s, self.writer.append)
