"""An engine's life in a run: started, checked, readied for each block, and started again."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

from rig.cache.layout import Layout
from rig.calls.expected import Hits
from rig.calls.review import TaskMemory
from rig.calls.sender import Sender
from rig.core.checklist import Caution, Checklist
from rig.core.clock import now_s
from rig.core.errors import BadInput, RigError
from rig.core.hub import revision_of
from rig.core.ids import new_id
from rig.core.messages import Message, Tools
from rig.core.terminal import say
from rig.engines import engine_for
from rig.engines.base import EngineFacts, Refused
from rig.meters.placement import Placement
from rig.meters.station import Meters, NoMeters
from rig.record.schema import Start
from rig.record.store import Store
from rig.runner.host import describe_host
from rig.runner.probes import (
    CacheProbe,
    check_attention,
    check_tool_calls,
    reference_seconds,
    warm_up,
)
from rig.study.settings import Study
from rig.tokens.template_checks import check_template
from rig.tokens.tokenizer import Tokenizer
from rig.workloads.base import Workload

LISTEN_S = 0.5  # how long an attached server must be quiet
UNKNOWN_BLOCK = 128  # tokens by which a server that tells no block size may round a hit down


class Session:
    """This much is all that a simulated engine needs."""

    outlasts_faults = False

    def __init__(self, study: Study, workload: Workload, store: Store, checks: Checklist) -> None:
        self._study = study
        self._workload = workload
        self._store = store
        self._checks = checks
        self._tokenizer = Tokenizer(study)
        self._tokenizer.load()
        self._check_template()
        self.engine = engine_for(study)(study, self._tokenizer, store.folder / "engine.log")
        self.meters = NoMeters()
        self.layout = Layout(1)
        self.take_turns = True
        self._memories: dict[str, TaskMemory] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.engine.stop()

    def start(self) -> Start:
        facts = self.engine.start()
        self._facts, self.layout = facts, facts.layout or Layout(facts.block_size or 1)
        facts = self._examine(facts)
        cautions = [found.detail for found in self._checks.findings if found.status == "warning"]
        conditions: dict[str, Any] = {
            "model_revision": revision_of(self._study.model, self._study.revision),
            "tokenizer": self._tokenizer.fingerprint,
            "gpus": [],
        }
        return Start(
            start=new_id(),
            start_s=now_s(),
            conditions=conditions | facts.conditions,
            details=facts.details | self._workload.details | {"layout": vars(self.layout)},
            notes=facts.notes + self._workload.notes,
            warnings=self._workload.warnings + cautions,
        )

    def restart(self) -> Start:
        self.engine.stop()
        return self.start()

    def ready_block(self, block: str, arm: str) -> tuple[bool, float | None, float | None]:
        """Gives whether the cache was reset, the idle power, and the seconds of cooling down."""
        return self.engine.reset(), None, None

    def start_cold(self, block: str, arm: str) -> float | None:
        """Before attempts that get a new salt. Gives the time of the reference request."""
        return None

    def review_hits(self, hits: Callable[[], Hits], alone: bool, cold: bool) -> dict[str, Any]:
        """The fields of an attempt's line that say what could have hit."""
        return {} if alone and not self.layout.blocks else hits().when_alone()

    def memory_for(self, task: str) -> TaskMemory:
        """No time is measured, so the arms share the work of tokenizing a task."""
        if task not in self._memories:
            if max(self._study.protocol.concurrency) == 1:  # a task's arms come in a row
                self._memories.clear()
            self._memories[task] = self._new_memory(task)
        return self._memories[task]

    def _new_memory(self, task: str) -> TaskMemory:
        self._workload.pretokenize(task, tokenizer := self._tokenizer.fresh())
        return TaskMemory(tokenizer)

    def _check_template(self) -> None:
        self._workload.check_template(self._tokenizer, self._checks)

    def _examine(self, facts: EngineFacts) -> EngineFacts:
        self._checks.do("attention", lambda: check_attention(self._tokenizer, facts))
        return facts


class MeteredSession(Session):
    """A real engine is also probed and metered, and may fail."""

    outlasts_faults = True
    meters: Meters

    def __init__(self, study: Study, workload: Workload, store: Store, checks: Checklist) -> None:
        self._placement = Placement(study.meters.gpus)
        # An attached server renders a live model's prompts, with a template that may not be ours.
        self._their_template = bool(study.engine.url) and workload.source == "measured"
        super().__init__(study, workload, store, checks)
        self.take_turns = study.protocol.take_turns
        self._needs_reset = False
        self._restarted = False

    def restart(self) -> Start:
        self._restarted = True
        return super().restart()

    def ready_block(self, block: str, arm: str) -> tuple[bool, float | None, float | None]:
        self._wait_for_quiet(self._study.protocol.patience_s)
        reset = not self._study.engine.allow_other_traffic and self.engine.reset()
        warm_up(self._sender(block, arm), self._tokenizer, self._workload.tools)
        if not self.meters.cards:
            return reset, None, None
        return reset, *self.meters.read_idle(self._study.protocol.idle_s)

    def start_cold(self, block: str, arm: str) -> float | None:
        reference_s = reference_seconds(self._sender(block, arm), self._tokenizer)
        if self._needs_reset and not self.engine.reset():
            raise Refused("the engine did not reset its cache.")
        return reference_s

    def review_hits(self, hits: Callable[[], Hits], alone: bool, cold: bool) -> dict[str, Any]:
        try:
            found = hits()
        except BadInput:  # an attached server may have a template that the rig lacks
            return {}
        if cold:
            found.refuse_surplus()
        fields = {} if alone and not self._study.engine.blocks else found.when_alone()
        if self._facts.layout is None:
            return fields
        slack = UNKNOWN_BLOCK if self._facts.block_size is None else 0
        return fields | found.missed(slack if self.layout.plain else self.layout.block_size)

    def memory_for(self, task: str) -> TaskMemory:
        """Where time counts, no arm may profit from text that was tokenized for another."""
        return self._new_memory(task)

    def _sender(self, block: str | None = None, arm: str | None = None) -> Sender:
        return Sender(self.engine, self._store.append, self._workload.source, block, arm)

    def _check_template(self) -> None:
        if not self._their_template:
            super()._check_template()

    def _examine(self, facts: EngineFacts) -> EngineFacts:
        study, check = self._study, self._checks.do
        self.meters = Meters(study, self.engine, facts, self._placement, self._store.append)
        check("attention", lambda: check_attention(self._tokenizer, facts))
        patience_s = study.protocol.patience_s if self._restarted else 0
        if check("other work", lambda: self._wait_for_quiet(patience_s, LISTEN_S)):
            self._probe(facts)
        cards, notes = self.meters.cards, list(facts.notes)
        if self.meters.why_no_energy:
            say(f"Energy will not be measured: {self.meters.why_no_energy}.")
            notes.append(f"Energy was not measured: {self.meters.why_no_energy}.")
        elif unreadable := self._placement.unreadable:
            self._checks.do("GPU", lambda: Caution(f"{unreadable}. Any work on it is not metered."))
        if study.engine.url and self.engine.traffic() is None:
            notes.append("The server gives no counters, so other clients could not be detected.")
        described = {"gpus": {card.uuid: card.describe() for card in cards}}
        return replace(
            facts,
            conditions=facts.conditions | {"gpus": [card.name for card in cards]},
            details=describe_host() | facts.details | described,
            notes=notes,
        )

    def _probe(self, facts: EngineFacts) -> None:
        check, sender, tools = self._checks.do, self._sender(), self._workload.tools
        cache = CacheProbe(self._study, sender, self._tokenizer, facts)
        if check("cached tokens", cache.reports) and check("a repeat", cache.repeats):
            check("isolation", cache.isolates)
        self._needs_reset = cache.needs_reset
        check("tool calls", lambda: check_tool_calls(self._study, sender, tools))
        if self._their_template:
            check("chat template", lambda: check_template(self._as_served, tools))
        if self._checks.passed:
            self._workload.meet_engine(sender, self._tokenizer, facts.max_context)

    def _as_served(self, messages: list[Message], tools: Tools) -> str:
        theirs = self.engine.prompt_text(messages, tools)
        return theirs or self._tokenizer.template.render(messages, tools)

    def _wait_for_quiet(self, patience_s: float, listen_s: float = 0) -> str:
        """Add no load, and reset no cache, while someone else is using the engine or its cards."""
        deadline = now_s() + patience_s
        while other := self._other_work(listen_s):
            if now_s() >= deadline:
                raise RigError(other)
            listen_s = LISTEN_S
            time.sleep(listen_s)
        return "none found"

    def _other_work(self, listen_s: float) -> str | None:
        if pids := self.meters.other_processes():
            return f"process {min(pids)} computes on the GPU, and would be metered too. End it."
        if self._study.engine.allow_other_traffic or not (before := self.engine.traffic()):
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
