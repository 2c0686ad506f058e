"""An engine that is up and checked, with its meters."""

from typing import Self

from rig.engines import make_engine
from rig.engines.base import EngineFault
from rig.meters.calls import Caller, new_id
from rig.meters.clock import now_s
from rig.meters.nvml import Card
from rig.meters.placement import Placement
from rig.meters.window import Window
from rig.record.schema import Start
from rig.record.writer import Writer
from rig.runner.checks import check_cache, check_template
from rig.runner.host import describe_host
from rig.runner.workload import Workload
from rig.study import Study
from rig.tokens.tokenizer import Tokenizer


class Bench:
    def __init__(self, study: Study, workload: Workload, writer: Writer) -> None:
        self.study = study
        self.workload = workload
        self.writer = writer
        self._placement = Placement(study.meters.gpus)
        self.tokenizer = Tokenizer(study)
        check_template(self.tokenizer, workload.tools)
        self.engine = make_engine(study, self.tokenizer, writer.folder / "engine.log")
        self.cards: list[Card] = []
        self.why_no_energy = ""
        self._restarts = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.engine.stop()

    def start(self) -> Start:
        facts = self.engine.start()
        check_cache(self.caller(), self.tokenizer, facts)
        self.cards, self.why_no_energy = self._placement.cards(facts.gpu_uuids, facts.pids)
        notes = [] if self.cards else [f"Energy was not measured: {self.why_no_energy}."]
        return Start(
            start=new_id(),
            start_s=now_s(),
            conditions=facts.conditions
            | {"tokenizer": self.tokenizer.fingerprint, "gpus": [card.name for card in self.cards]},
            details=describe_host()
            | facts.details
            | {"gpus": {card.uuid: card.describe() for card in self.cards}},
            notes=facts.notes + notes,
        )

    def restart(self, fault: EngineFault) -> Start:
        """Start a launched engine anew, or check an attached one again, unless it keeps failing."""
        if self._restarts >= self.study.protocol.max_restarts:
            raise EngineFault(f"giving up after {self._restarts} restarts: {fault}")
        self._restarts += 1
        self.engine.stop()
        return self.start()

    def caller(
        self, block: str | None = None, arm: str | None = None, task: str | None = None
    ) -> Caller:
        """For a new attempt at `task`; without one, for set-up requests."""
        attempt_id = new_id() if task else None
        source = self.workload.source
        return Caller(self.engine, self.writer.append, source, block, arm, task, attempt_id)

    def window(self) -> Window:
        return Window(self.cards, self.study.meters.interval_s, self.writer.append)
