"""Reads NVIDIA cards through NVML. Every vendor call is in this file."""

from collections.abc import Callable
from typing import Any

import psutil
import pynvml

from rig.core.clock import now_s
from rig.record.schema import PowerSample

# These bits of NVML's reasons for slower clocks mean heat, found in software and in hardware.
THERMAL = 0x20 | 0x40
SHARED_MEMORY_CHIPS = ("GB10", "Thor", "Orin")


class Card:
    """One GPU. It goes by UUID, because NVML's indexes need not be CUDA's."""

    def __init__(self, handle: object) -> None:
        self._handle = handle
        self.uuid: str = pynvml.nvmlDeviceGetUUID(handle)
        self.name: str = pynvml.nvmlDeviceGetName(handle)

    def _ask(self, query: Callable[[object], Any]) -> Any:
        """Return NVML's answer for this card, or None if the card cannot give one."""
        try:
            return query(self._handle)
        except pynvml.NVMLError:
            return None

    def _milli(self, query: Callable[[object], Any]) -> float | None:
        """Return an answer that NVML gives in millijoules or milliwatts, in joules or watts."""
        value = self._ask(query)
        return None if value is None else float(value) / 1000

    def sample(self) -> PowerSample:
        """Read both the energy counter and the power, since a card may offer only one of them."""
        return PowerSample(
            time_s=now_s(),
            gpu=self.uuid,
            counter_j=self._milli(pynvml.nvmlDeviceGetTotalEnergyConsumption),
            power_w=self._milli(pynvml.nvmlDeviceGetPowerUsage),
        )

    def computing_pids(self) -> set[int]:
        """Return the processes that compute on it, without a desktop's, which may also compute."""
        listed = self._ask(pynvml.nvmlDeviceGetComputeRunningProcesses) or ()
        return {process.pid for process in listed} - self.drawing_pids()

    def drawing_pids(self) -> set[int]:
        """Return the processes that use it for graphics.

        A desktop on the card only flags a measurement, whereas another computing process spoils it.
        """
        listed = self._ask(pynvml.nvmlDeviceGetGraphicsRunningProcesses) or ()
        return {process.pid for process in listed}

    def too_hot(self) -> bool:
        """Tell whether heat is slowing its clocks.

        A measurement on such a card is flagged, since its times are not the card's usual ones.
        """
        reasons = self._ask(pynvml.nvmlDeviceGetCurrentClocksEventReasons) or 0
        return bool(reasons & THERMAL)

    def is_split(self) -> bool:
        """Tell whether MIG divides it into slices, which all add to one energy counter.

        Such a card is not metered, because the engine's share of the energy cannot be told.
        """
        modes = self._ask(pynvml.nvmlDeviceGetMigMode)
        if not modes:
            return False
        current_mode = modes[0]  # The other is the mode that is pending.
        return bool(current_mode)

    @property
    def shares_host_memory(self) -> bool:
        """Whether it has no memory of its own, as in a DGX Spark. NVML then tells none."""
        return any(chip in self.name for chip in SHARED_MEMORY_CHIPS)

    def free_bytes(self) -> int | None:
        """Return the memory that a model could take, to check beforehand that it fits, or None."""
        if self.shares_host_memory:
            return int(psutil.virtual_memory().available)
        memory = self._ask(pynvml.nvmlDeviceGetMemoryInfo)
        return int(memory.free) if memory else None

    def compute_capability(self) -> tuple[int, int] | None:
        """Return the chip's generation, which decides what kernels and what nvcc vLLM needs."""
        found = self._ask(pynvml.nvmlDeviceGetCudaComputeCapability)
        return (found[0], found[1]) if found else None

    def newest_cuda(self) -> int | None:
        """Return the newest major version of CUDA that the driver runs.

        A study is refused if vLLM was built for a newer one.
        """
        version = self._ask(lambda _: pynvml.nvmlSystemGetCudaDriverVersion())
        # NVML gives 1000 times the major version, plus 10 times the minor.
        return version // 1000 if version else None

    def describe(self) -> dict[str, Any]:
        """Return what the record keeps about the card that its energy was measured on."""
        return {
            "name": self.name,
            "power_limit_w": self._milli(pynvml.nvmlDeviceGetEnforcedPowerLimit),
            "driver": self._ask(lambda _: pynvml.nvmlSystemGetDriverVersion()),
        }


def find_cards() -> tuple[list[Card], str]:
    """Return the cards of this machine that can be read, and what to say of any that cannot."""
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError_LibraryNotFound:
        return [], "this machine has no NVIDIA driver"
    except pynvml.NVMLError as error:
        return [], f"no NVIDIA GPU can be read on this machine (NVML says: {error})"
    if not count:
        return [], "this machine has no NVIDIA GPU"
    cards = []
    problems = []
    for index in range(count):
        try:
            cards.append(Card(pynvml.nvmlDeviceGetHandleByIndex(index)))
        except pynvml.NVMLError as error:
            problems.append(f"GPU {index} cannot be read (NVML says: {error})")
    return cards, "; ".join(problems)
