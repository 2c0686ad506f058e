"""Holds a real engine's session: it is probed before the work, and metered during it.

An attached server is one that the rig reaches by a URL and did not launch. A salt is a value sent
with a request that keeps its cache entries apart from those of other salts.
"""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from rig.core.checklist import Caution, Checklist
from rig.core.clock import now_s
from rig.core.errors import BadInput, RigError
from rig.core.messages import Message, Tools
from rig.core.notes import note
from rig.measure.call.sender import Sender
from rig.measure.engines.base import EngineFacts, Refused
from rig.measure.loop.plan import PlannedBlock
from rig.measure.loop.probes import (
    CacheProbe,
    check_attention,
    check_tool_calls,
    reference_seconds,
    warm_up,
)
from rig.measure.loop.session import Session
from rig.measure.machine import describe_host, on_these_cards
from rig.measure.meters.attempt_meters import Meters
from rig.measure.meters.placement import Placement
from rig.measure.review.hits import Hits
from rig.measure.workload import Workload
from rig.record.schema import Start
from rig.record.store import Store
from rig.settings.load import CONFIGS
from rig.settings.study import Study
from rig.tokens.template_checks import check_template

LISTEN_S = 0.5  # how long an attached server must be quiet


class MeteredSession(Session):
    """A real engine is also probed and metered, and may fail."""

    finishes_block_on_interrupt = True
    meters: Meters

    def __init__(
        self, study: Study, workload: Workload, store: Store, checks: Checklist, card: str = ""
    ) -> None:
        self._placement = Placement(study.meters.gpus)
        # An attached server renders a live model's prompts, with a template that may not be ours.
        self._server_renders_prompts = bool(study.engine.url) and workload.kind.has_live_model
        study = on_these_cards(study, self._placement.candidates, checks)
        super().__init__(study, workload, store, checks, card)
        self._needs_reset = False
        self._restarted = False
        self._quickest_reference_s = math.inf

    def restart(self) -> Start:
        """Restart the engine. Unlike the first start, this waits for others' work to end."""
        self._restarted = True
        return super().restart()

    def ready_block(
        self, block: str, planned: PlannedBlock
    ) -> tuple[bool, float | None, float | None]:
        """Wait for other work to end, reset the cache, warm up, and read the idle power.

        Returns whether the cache was reset, the idle watts, and the seconds of cooling down.
        """
        self._wait_for_quiet(self._study.protocol.patience_s)
        reset = False
        # A reset would also take the cache from the server's other users.
        if not self._study.engine.allow_other_traffic:
            reset = self.engine.reset()
        warm_up(self.sender(block, planned.arm), self.tokenizer, self._workload.tools)
        if not self.meters.cards:
            return reset, None, None
        idle_w, cool_down_s = self.meters.read_idle(self._study.protocol.idle_s)
        return reset, idle_w, cool_down_s

    def start_cold(self, block: str, arm: str) -> float | None:
        """Time a small request, whose seconds show a slowed engine, and then empty the cache."""
        reference_s = reference_seconds(
            self.sender(block, arm), self.tokenizer, self._quickest_reference_s
        )
        self._quickest_reference_s = min(self._quickest_reference_s, reference_s)
        self.empty_cache()
        return reference_s

    @property
    def runs_at_once(self) -> bool:
        """False also if salts are ignored, since a reset would empty every attempt's cache."""
        return super().runs_at_once and not self._needs_reset

    def empty_cache(self) -> None:
        """Reset the cache if the probe found that salts are ignored. Else a new salt will do."""
        if self._needs_reset and not self.engine.reset():
            raise Refused("the engine did not reset its cache.")

    def review_hits(self, hits: Callable[[], Hits], alone: bool, cold: bool) -> dict[str, Any]:
        """Compare the engine's hits with what could have hit, and return fields for the line.

        If the attempt began `cold`, a hit that is too large raises Disturbed, which makes it
        invalid. `alone` means that it had no other agents and no forced misses.
        """
        try:
            comparison = hits()
        except BadInput:  # An attached server may have a template that the rig lacks.
            return {}
        if cold:
            comparison.refuse_surplus()
        ran_as_if_alone = alone and not self._study.engine.blocks
        fields = {} if ran_as_if_alone else comparison.when_alone()
        if self.facts.layout is None:
            return fields
        return fields | comparison.missed(knows_block_size=self.facts.block_size is not None)

    def sender(self, block: str | None = None, arm: str | None = None) -> Sender:
        """Return a sender for set-up requests, which are recorded but charged to no attempt."""
        return Sender(self.engine, self._store.append, self._workload.kind, block, arm)

    def _check_template(self) -> None:
        """Check our template, unless the server uses its own. `_probe` checks that one later."""
        if not self._server_renders_prompts:
            super()._check_template()

    def _examine(self, facts: EngineFacts) -> EngineFacts:
        """Set up the meters, probe the started engine, and add what was found to its facts."""
        study = self._study
        check = self._checks.do
        self.meters = Meters(study, self.engine, facts, self._placement, self._store.append)
        check("attention", lambda: check_attention(self.tokenizer, facts))
        patience_s = study.protocol.patience_s if self._restarted else 0
        if check("other work", lambda: self._wait_for_quiet(patience_s, LISTEN_S)):
            self._probe(facts)
        cards = self.meters.cards
        notes = list(facts.notes)
        if self.meters.why_no_energy:
            self._checks.tell(f"Energy will not be measured: {self.meters.why_no_energy}.")
            notes.append(note("no_energy", reason=self.meters.why_no_energy))
        elif unreadable := self._placement.unreadable:
            self._checks.do("GPU", lambda: Caution(f"{unreadable}. Any work on it is not metered."))
        if study.engine.url and self.engine.traffic() is None:
            notes.append(note("no_counters"))
        described = {"gpus": {card.uuid: card.describe() for card in cards}}
        return replace(
            facts,
            conditions=facts.conditions | {"gpus": [card.name for card in cards]},
            details=describe_host() | facts.details | described,
            notes=notes,
        )

    def _probe(self, facts: EngineFacts) -> None:
        """Send the requests that check the cache, tool calls and the server's template."""
        check = self._checks.do
        sender = self.sender()
        tools = self._workload.tools
        cache = CacheProbe(self._study, sender, self.tokenizer, facts)
        if check("cached tokens", cache.reports) and check("a repeat", cache.repeats):
            check("isolation", cache.isolates)
        self._needs_reset = cache.needs_reset
        check("tool calls", lambda: check_tool_calls(self._study, sender, tools))
        if self._server_renders_prompts:
            check("chat template", lambda: self._check_servers_template(tools))
        if self._checks.passed:
            self._workload.meet_engine(sender, self.tokenizer, facts.max_context, self._checks)

    def _check_servers_template(self, tools: Tools) -> str:
        """Check the server's chat template, or ours where the server does not show its prompts.

        The check is that old turns render the same as the history grows, or else no call could hit
        them.
        """
        if not self.engine.prompt_text([{"role": "user", "content": "Go on."}], tools):
            return check_template(self.tokenizer.template.render, tools)
        fix = (
            "The server renders a live model's prompts itself, whatever template the rig is "
            "given. Start the server with one that keeps them, as in: vllm serve MODEL "
            f"--chat-template {CONFIGS / 'chatml.jinja'}. Or use --set agent.actions=text."
        )
        return check_template(self._as_served, tools, fix)

    def _as_served(self, messages: list[Message], tools: Tools) -> str:
        """Return the prompt as the server renders it, or as we do where it does not tell."""
        served = self.engine.prompt_text(messages, tools)
        return served or self.tokenizer.template.render(messages, tools)

    def _wait_for_quiet(self, patience_s: float, listen_s: float = 0) -> str:
        """Wait until nobody else uses the engine or its cards, or raise after `patience_s`.

        The rig must add no load, and reset no cache, while someone else is at work.
        """
        deadline = now_s() + patience_s
        while complaint := self._other_work(listen_s):
            if now_s() >= deadline:
                raise RigError(complaint)
            listen_s = LISTEN_S
            time.sleep(listen_s)
        return "nothing else is using the engine or its cards"

    def _other_work(self, listen_s: float) -> str | None:
        """Return a message about others' work on the GPU or the server, or None without any."""
        if pids := self.meters.other_processes():
            return f"process {min(pids)} computes on the GPU, and would be metered too. End it."
        if self._study.engine.allow_other_traffic:
            return None
        before = self.engine.traffic()
        if not before:
            return None
        time.sleep(listen_s)
        after = self.engine.traffic() or before
        tokens_before = before.prompt_tokens + before.output_tokens
        tokens_after = after.prompt_tokens + after.output_tokens
        if before.busy or after.busy or tokens_after > tokens_before:
            return (
                "the server has other traffic, so the rig will neither reset its cache nor add "
                "load. To measure beside that traffic, without resets and with its effect in the "
                "figures, set engine.allow_other_traffic=true."
            )
        return None
