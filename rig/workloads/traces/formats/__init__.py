"""One format of recording a file. Each file's `FORMAT` says how to recognise and to read it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any, Protocol

from rig.core.registry import members
from rig.workloads.traces.trace import Trace


class LineReader(Protocol):
    def feed(self, line: dict[str, Any]) -> None: ...

    def traces(self) -> Iterator[Trace]: ...


@dataclass(frozen=True)
class Lines:
    """A format whose lines are read together. It is recognised from all of a file's values."""

    claims: Callable[[list[Any]], bool]
    reader: Callable[[], LineReader]
    general: bool = False
    """A general format is tried only after those of particular programs."""


@dataclass(frozen=True)
class Document:
    """A format in which one JSON object is one recording."""

    claims: Callable[[dict[str, Any]], bool]
    read: Callable[[dict[str, Any]], Trace]
    general: bool = False


def any_object_has(*keys: str) -> Callable[[list[Any]], bool]:
    return lambda values: any(isinstance(v, dict) and v.keys() >= {*keys} for v in values)


@cache
def all_formats() -> list[Lines | Document]:
    found = [import_module(f"{__name__}.{name}").FORMAT for name in members(__name__)]
    return sorted(found, key=lambda each: each.general)
