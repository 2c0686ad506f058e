"""Reads one file of recordings, and recognises its format by its content."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rig.core.errors import WRONG_SHAPE, BadInput
from rig.core.files import read_json_lines, read_text
from rig.core.terminal import plain
from rig.workloads.traces.formats import Document, LineReader, Lines, all_formats
from rig.workloads.traces.formats.messages import read_messages
from rig.workloads.traces.trace import Trace

MAX_BYTES = 500_000_000
Values = list[tuple[int | None, Any]]
"""A file's one JSON value, or those of its lines or rows with their numbers."""


def read_values(file: Path, problems: list[str]) -> Values:
    if file.suffix.lower() == ".parquet":
        return _rows(file)
    text = read_text(file, MAX_BYTES)
    try:
        return [(None, json.loads(text))]
    except RecursionError:
        raise BadInput(f"{file} is nested too deeply.") from None
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            cause = f"line {error.lineno} is not JSON, or is cut off: {error.msg}"
            raise BadInput(f"{file}, {cause}." if text.strip() else f"{file} is empty.") from None
    lines: Values = []
    try:
        lines.extend(read_json_lines(file, text))
    except BadInput as error:
        if not lines and (indented := _one_after_another(text)):
            return indented
        if len(lines) < sum(1 for line in text.split("\n") if line.strip()) - 1 or not lines:
            raise
        problems.append(plain(f"{error} The lines before it were read."))
    return lines


def _one_after_another(text: str) -> Values:
    """Values that each take several lines, as OpenTelemetry's console exporter prints them."""
    try:
        return [(None, json.loads(each)) for each in re.split(r"(?m)(?<=^})\s*(?=^{)", text)]
    except ValueError:
        return []


def _rows(file: Path) -> Values:
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(file)
        groups = map(table.metadata.row_group, range(table.num_row_groups))
        if sum(group.total_byte_size for group in groups) > MAX_BYTES:
            raise BadInput(f"{file} unpacks to more than the limit of {MAX_BYTES // 10**6} MB.")
        if not table.metadata.num_rows:
            raise BadInput(f"{file} has no rows.")
        return list(enumerate(table.read().to_pylist(), 1))
    except (pyarrow.ArrowException, OSError) as error:
        raise BadInput(f"{file} is not Parquet, or is cut off: {error}") from None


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
