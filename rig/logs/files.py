"""Reads one file of recordings, and recognises its format by its content."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rig.core.errors import WRONG_SHAPE, BadInput
from rig.logs.formats import Document, LineReader, Lines, all_formats
from rig.logs.formats.messages import read_messages
from rig.logs.trace import Trace
from rig.logs.values import Values


def read_traces(file: Path, lines: Values, gaps: Counter[str]) -> list[Trace]:
    with shaped(file, lines[0][0]):
        if len(lines) == 1 and isinstance(items := lines[0][1], list) and _line_reader(items):
            lines = [(None, item) for item in items]  # a log's lines, saved as one array
        reader = _line_reader([value for _, value in lines])
    traces = []
    for number, value in lines:
        with shaped(file, number):
            if reader:
                reader.feed(value)
            elif isinstance(value, dict) and value.get("valid") is False:
                gaps["invalid attempts, left out"] += 1
            else:
                traces += _read_document(value)
    with shaped(file, None):
        return list(reader.traces()) if reader else traces


def _line_reader(values: list[Any]) -> LineReader | None:
    return next(
        (f.reader() for f in all_formats() if isinstance(f, Lines) and f.claims(values)), None
    )


def _read_document(data: Any) -> list[Trace]:
    if isinstance(data, list) and data:
        if isinstance(data[0], dict) and "role" in data[0]:
            return [read_messages(data)]
        return [trace for item in data for trace in _read_document(item)]
    for each in all_formats() if isinstance(data, dict) else ():
        if isinstance(each, Document) and each.claims(data):
            read = each.read(data)
            return read if isinstance(read, list) else [read]
    raise ValueError("it is in none of the known formats")


@contextmanager
def shaped(file: Path, line: int | None) -> Iterator[None]:
    """The readers take a format's shape for granted. This names the place where it was not so."""
    try:
        yield
    except WRONG_SHAPE as error:
        cause = f"the key {error} is missing" if isinstance(error, KeyError) else error
        unit = "row" if file.suffix.lower() == ".parquet" else "line"
        raise BadInput(f"{file}{f', {unit} {line}' if line else ''}: {cause}.") from None
