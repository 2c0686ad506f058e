"""Spreads work over the processor's cores."""

import os
import sys
import threading
from collections.abc import Callable, Sequence
from itertools import chain, pairwise
from multiprocessing import current_process, get_context, parent_process
from multiprocessing.connection import Connection
from pathlib import Path
from pickle import dumps, loads
from typing import TypeVar

from rig.core.errors import RigError

T = TypeVar("T")
R = TypeVar("R")
MOST_CORES = 8  # each needs a tokenizer of its own
BATCH = 500  # results, since unpickling all at once takes twice their memory


def on_cores(work: Callable[[Sequence[T]], list[R]], items: Sequence[T]) -> list[R]:
    """What `work(items)` gives. The first share is done here and shows the progress, and each
    other in a fork. A program with threads, or a pool's worker, does it all itself."""
    forks = (
        sys.platform == "linux" and threading.active_count() == 1 and not current_process().daemon
    )
    cores = min(len(os.sched_getaffinity(0)), MOST_CORES, len(items)) if forks else 1
    ends = [len(items) * core // cores for core in range(1, cores + 1)]

    def in_fork(share: Sequence[T], parent: Connection) -> None:
        threading.Thread(target=_end_with_parent, daemon=True).start()
        sys.stderr = Path(os.devnull).open("w")  # noqa: SIM115
        try:
            done = work(share)
            parent.send([dumps(done[at : at + BATCH]) for at in range(0, len(done), BATCH)])
        except Exception as error:
            parent.send(error)

    context, children = get_context("fork"), []
    try:
        for start, end in pairwise(ends):
            ours, theirs = context.Pipe(duplex=False)
            (child := context.Process(target=in_fork, args=[items[start:end], theirs])).start()
            children.append((child, ours))
            theirs.close()
        found = work(items[: ends[0]])
        for _, pipe in children:
            if isinstance(answer := pipe.recv(), Exception):
                raise answer
            found += chain.from_iterable(map(loads, answer))
        return found
    except EOFError:
        raise RigError("a part of the work was killed, perhaps for lack of memory.") from None
    finally:
        for child, _ in children:
            child.kill()
            child.join()


def _end_with_parent() -> None:
    if parent := parent_process():
        parent.join()
        os._exit(1)
