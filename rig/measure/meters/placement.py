"""Decides which cards to meter: only those that the engine is known to run on."""

from collections.abc import Sequence

import psutil

from rig.core.errors import BadInput, unknown
from rig.measure.meters.nvml import Card, find_cards


class Placement:
    """Made before the engine starts, so that it can tell what the engine added."""

    def __init__(self, named: Sequence[str]) -> None:
        self._cards, self.unreadable = find_cards()
        by_uuid = {card.uuid: card for card in self._cards}
        for uuid in named:
            if uuid not in by_uuid:
                misspelt = unknown("GPU", uuid, by_uuid) if by_uuid else ""
                raise BadInput(f"meters.gpus: {misspelt} {self.unreadable}".rstrip())
        self._named = [by_uuid[uuid] for uuid in dict.fromkeys(named)]
        self._before = {card.uuid: card.computing_pids() for card in self._cards}

    @property
    def candidates(self) -> list[Card]:
        return self._named or self._cards

    def cards(self, uuids: Sequence[str] | None, pids: set[int]) -> tuple[list[Card], str]:
        """The cards to meter, or none and the reason.

        `uuids` are the cards that the engine knows itself to be on (None if it cannot tell), and
        `pids` its processes, if the rig started it.
        """
        if not self._cards:
            return [], self.unreadable
        if uuids is not None:
            found = [card for card in self._cards if card.uuid in uuids]
            why = "NVML does not list the engine's device" if uuids else "the engine is on the CPU"
        elif pids:
            found = [card for card in self._cards if card.computing_pids() & pids]
            found = found or self._named or self._with_new_foreign_pid()
            why = "NVML shows the engine on no card; if it is on one, name it in meters.gpus"
        else:
            found = self._named
            why = "an attached server could be anywhere; name its cards' UUIDs in meters.gpus"
        if not found:
            return [], why
        if any(card.is_split() for card in found):
            return [], "the GPU is divided by MIG, and its one counter is shared by all slices"
        samples = [card.sample() for card in found]
        if any(sample.counter_j is None and sample.power_w is None for sample in samples):
            return [], "the engine's GPU reports neither energy nor power"
        return found, ""

    def engine_pids(self, card: Card, pids: set[int]) -> set[int]:
        """The processes on a metered card that are the engine's, just after it has started."""
        if not pids:  # attached: whatever is there must be taken for the engine
            return card.computing_pids()
        return pids | {
            pid
            for pid in card.computing_pids() - self._before[card.uuid]
            if not psutil.pid_exists(pid)
        }

    def _with_new_foreign_pid(self) -> list[Card]:
        """In a container NVML gives the host's process ids, which name no process in here."""
        return [
            card
            for card in self._cards
            if any(
                not psutil.pid_exists(p) for p in card.computing_pids() - self._before[card.uuid]
            )
        ]
