"""The JSON values in a file of recordings."""

import json
import re
from pathlib import Path
from typing import Any

from rig.core.errors import BadInput
from rig.core.files import read_json_lines, read_text
from rig.core.terminal import plain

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
