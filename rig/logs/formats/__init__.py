"""One format of recording a file. Each file's `FORMAT` says how to recognise and to read it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, Protocol

from rig.core.registry import members
from rig.logs.trace import Trace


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
    """A format in which one JSON object is one recording, or several in a row."""

    claims: Callable[[dict[str, Any]], bool]
    read: Callable[[dict[str, Any]], Trace | list[Trace]]
    general: bool = False


@dataclass(frozen=True)
class Stored:
    """A format that is a whole folder, or a file that is not JSON. It is asked first."""

    claims: Callable[[Path], bool]
    read: Callable[[Path], Iterable[Trace]]
    general: bool = False


def any_object_has(*keys: str) -> Callable[[list[Any]], bool]:
    return lambda values: any(isinstance(v, dict) and v.keys() >= {*keys} for v in values)


@cache
def all_formats() -> list[Lines | Document | Stored]:
    """A file's `FORMAT` is one of these, or a tuple of them."""
    named = (import_module(f"{__name__}.{name}").FORMAT for name in members(__name__))
    found = [each for some in named for each in (some if isinstance(some, tuple) else [some])]
    return sorted(found, key=lambda each: each.general)
