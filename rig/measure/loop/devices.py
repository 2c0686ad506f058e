"""An engine on each card, or on each group of cards, which all take their work from one list."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Generic, TypeVar

from rig.core.errors import BadInput, RigError
from rig.core.terminal import say
from rig.measure.cards.layouts import cards_in, number
from rig.measure.meters.nvml import find_cards
from rig.policies.view import PolicyFailed
from rig.record.reader import read_attempts, read_lines
from rig.record.schema import Attempt, Block, Start
from rig.settings.study import Study

T = TypeVar("T")
GRACE_S = 20


class Todo(Generic[T]):
    """Work that is taken may come back, so the list is over only once all of it is done."""

    def __init__(self, items: Iterable[T]) -> None:
        self._items, self._taken, self._turn = deque(items), 0, threading.Lock()

    def take(self, may: Callable[[T], bool] = lambda _: True) -> T | None:
        with self._turn:
            if (item := next(filter(may, self._items), None)) is not None:
                self._items.remove(item)
                self._taken += 1
            return item

    def done(self, left: T | None = None) -> None:
        with self._turn:
            self._taken -= 1
            self._items.extendleft([left] if left else [])

    @property
    def over(self) -> bool:
        with self._turn:
            return not self._items and not self._taken


def cards_of(folder: Path, kind: type[Attempt]) -> dict[tuple[str, int], str | None]:
    """By task and repeat, the card on which an arm has been timed. The other arms go there too."""
    cards = {start.start: start.details.get("card") for start in read_lines(folder, Start)}
    blocks = {block.block: cards.get(block.start) for block in read_lines(folder, Block)}
    return {(a.task, a.repeat): blocks.get(a.block) for a in read_attempts(folder, kind) if a.valid}


def studies_on(devices: str, study: Study) -> dict[str, Study]:
    """The study on each group of cards, by the group's name. `devices` is all, or as in 0,1."""
    if study.engine.kind != "vllm" or study.engine.url or study.engine.port or study.meters.gpus:
        raise BadInput(
            "--devices starts a vLLM on each card. Use --engine vllm, and leave out --url, "
            "engine.port and meters.gpus."
        )
    cards, why_none = find_cards()
    if not cards:
        raise BadInput(f"--devices: {why_none}.")
    names = list(map(str, range(len(cards))))
    chosen = names if devices == "all" else [each.strip() for each in devices.split(",")]
    if len(set(chosen)) < len(chosen) or set(chosen) - set(names):
        raise BadInput(
            f"--devices is all, or some of {','.join(names)}, as nvidia-smi counts them."
        )
    groups = [chosen[i : i + group_size(study)] for i in range(0, len(chosen), group_size(study))]
    if len(groups[-1]) < group_size(study):
        raise BadInput(
            f"an engine takes {group_size(study)} cards, and --devices has {len(chosen)}."
        )
    return {
        "+".join(group): study.model_copy(
            update={"meters": study.meters.model_copy(update={"gpus": uuids})}
        )
        for group in groups
        for uuids in [[cards[int(index)].uuid for index in group]]
    }


def group_size(study: Study) -> int:
    args = study.engine.args
    return cards_in(args) * (number(args, "--pipeline-parallel-size", "-pp") or 1)


def on_each(names: Sequence[str], work: Callable[[str], None], stop: Callable[[], None]) -> None:
    """A card that fails leaves its work to the others. Any other fault is the whole run's."""
    if not names[1:]:  # in this thread, where Ctrl-C takes effect at once
        return work(names[0])
    lost, fatal, ended = list[BaseException](), list[BaseException](), threading.Semaphore(0)

    def run(name: str) -> None:
        try:
            work(name)
        except BaseException as fault:
            own = isinstance(fault, RigError) and not isinstance(fault, PolicyFailed)
            (lost if own else fatal).append(fault)
            if own:
                say(f"Warning: card {name} is left out from here on: {fault}")
        finally:
            ended.release()

    for name in names:
        threading.Thread(target=run, args=[name], name=f"card {name}", daemon=True).start()
    running = len(names)
    try:
        while running and not any(not isinstance(each, KeyboardInterrupt) for each in fatal):
            running -= ended.acquire()
    finally:
        if running:
            stop()
        while running and ended.acquire(timeout=GRACE_S):
            running -= 1
    if fatal or len(lost) == len(names):
        raise (fatal or lost)[0]
