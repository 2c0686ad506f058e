"""Measures the attempts that are valid, or are run again, together."""

from collections.abc import Callable, Sequence

from rig.meters.calls import new_id
from rig.record.schema import Attempt, Block, Preload
from rig.runner.attempt import Arm, measure
from rig.runner.bench import Bench
from rig.runner.crowd import REST_INVALID, Crowd
from rig.runner.metering import Metering
from rig.runner.progress import Progress


def run_unit(
    bench: Bench, block: Block, arm: Arm, tasks: Sequence[str], progress: Progress
) -> None:
    """Commit a line for every attempt that began, whatever happens."""
    protocol, shared_salt = bench.study.protocol, new_id()
    lines: list[Attempt] = []
    # Calls that overlap cannot be metered one by one, so a crowd is metered as a whole.
    whole = Metering(bench) if block.concurrency > 1 else None

    def attempt(task: str, wait: Callable[[], None] | None = None) -> None:
        progress.doing(f"{task} under {block.arm}")
        caller = bench.caller(block.block, block.arm, task)
        (metering := whole or Metering(bench)).callers.append(caller)
        salt = shared_salt if protocol.cache_scope == "block" else new_id()
        line, fault = measure(bench, block, arm, caller, salt, None if whole else metering, wait)
        lines.append(line)
        if not whole:
            metering.share_out([line], block.idle_w)
        if fault:
            raise fault
        progress.finished(line)

    try:
        if whole:
            with whole.on():
                Crowd(block.concurrency, protocol.take_turns or bench.simulated).run(tasks, attempt)
            whole.share_out(lines, block.idle_w)
        else:
            for task in tasks:
                attempt(task)
    except BaseException as fault:
        reason = REST_INVALID if not all(line.valid for line in lines) else str(fault)
        for line in (line for line in lines if line.valid):
            line.valid, line.invalid_reason = False, reason or "interrupted"
            progress.again(line)
        raise
    finally:
        for line in (ended := list(lines)):
            line.together = len(ended)
            if preload := arm.preloads.get(line.task):
                _charge(line, preload, block.idle_w)
        bench.writer.commit(*ended)


def _charge(line: Attempt, preload: Preload, idle_w: float | None) -> None:
    """The search ran once, before the engine started. Every attempt that uses it pays for it."""
    line.preload, line.preload_s = preload.sha256, preload.query_s
    net_j = preload.query_net_j
    if net_j is None or idle_w is None or line.energy_j is None or line.net_energy_j is None:
        line.energy_j = line.net_energy_j = None
    else:
        line.energy_j += net_j + idle_w * preload.query_s
        line.net_energy_j += net_j
