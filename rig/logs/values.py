"""The JSON values in a file of recordings."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import orjson

from rig.core.errors import BadInput
from rig.core.files import read_text
from rig.core.terminal import plain

MAX_BYTES = 500_000_000
Values = list[tuple[int | None, Any]]
"""A file's one JSON value, or those of its lines or rows with their numbers."""


def by_line(file: Path, problems: list[str]) -> Iterator[tuple[int | None, Any]]:
    """A file of lines, without holding all of it. A damaged line costs only itself."""
    damaged: list[int] = []
    with file.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            try:
                yield number, orjson.loads(line)
            except ValueError:  # json is slower, and also takes half of a surrogate pair
                try:
                    yield from (
                        [(number, json.loads(line.decode("utf-8-sig")))] if line.strip() else ()
                    )
                except (ValueError, RecursionError):
                    damaged.append(number)
    problems += _about_damage(file, damaged)


def _about_damage(file: Path, damaged: list[int]) -> list[str]:
    more = f", as are {len(damaged) - 1} more" * (len(damaged) > 1)
    cause = f"is not JSON, or is cut off{more}. The other lines were read."
    return [plain(f"{file}, line {number} {cause}") for number in damaged[:1]]


def read_values(file: Path, problems: list[str]) -> Values:
    if file.suffix.lower() == ".parquet":
        return _rows(file)
    text = read_text(file, MAX_BYTES, errors="surrogateescape")
    try:
        return [(None, _parsed(text))]
    except RecursionError:
        raise BadInput(f"{file} is nested too deeply.") from None
    except ValueError as error:
        fault = error
    # A damaged line costs only itself. One that is still being written may end inside a character.
    lines: Values = []
    damaged: list[int] = []
    for number, line in enumerate(text.split("\n"), 1):
        try:
            lines += [(number, _parsed(line))] if line.strip() else []
        except (ValueError, RecursionError):
            damaged.append(number)
    whole = sum(isinstance(value, dict | list) for _, value in lines)
    if 0 < whole >= len(damaged):
        problems += _about_damage(file, damaged)
        return lines
    if not isinstance(fault, json.JSONDecodeError):
        raise BadInput(f"{file} is not UTF-8 text. Save it as UTF-8.")
    if indented := _one_after_another(text):
        return indented
    at = damaged[0] if damaged and fault.msg == "Extra data" else fault.lineno
    cause = f"line {at} is not JSON, or is cut off: {fault.msg}"
    raise BadInput(f"{file}, {cause}." if text.strip() else f"{file} is empty.")


def _parsed(text: str) -> Any:
    if not text.isascii():
        text.encode()  # fails on a byte that was not UTF-8
    return json.loads(text)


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
