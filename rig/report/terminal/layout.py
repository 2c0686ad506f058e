"""Lays out the parts that the screens share: a table, and the legend beneath it."""

from collections.abc import Mapping

from rig.core.terminal import WIDTH, wrapped

# These lengths are in characters. A name that is too wide keeps its start and its end.
WIDEST_NAME = 44
NAME_START = 13
NAME_END = 30
COLUMN_GAP = 2

Rows = list[list[str]]


def aligned(rows: Rows, width: int = WIDTH) -> list[str]:
    """Return a table's lines. Columns that do not fit are left out, but never the first figure."""
    name_column, *figure_columns = zip(*rows, strict=True)
    names = [_shortened(name) for name in name_column]
    name_width = max(map(len, names))
    lines = [name.ljust(name_width) for name in names]
    for index, column in enumerate(figure_columns):
        column_width = max(map(len, column)) + COLUMN_GAP
        if index > 0 and len(lines[0]) + column_width > width:
            break
        lines = [line + text.rjust(column_width) for line, text in zip(lines, column, strict=True)]
    return [line.rstrip() for line in lines]


def _shortened(name: str) -> str:
    """Return a name without its middle if it is too wide."""
    if len(name) <= WIDEST_NAME:
        return name
    return f"{name[:NAME_START]}…{name[-NAME_END:]}"


def legend(meanings: Mapping[str, str], width: int = WIDTH) -> list[str]:
    """Return a line for each term, with the meanings aligned."""
    term_width = max(map(len, meanings), default=0) + COLUMN_GAP
    lines = []
    for term, meaning in meanings.items():
        lines += wrapped(meaning, f"  {term + ':':{term_width}}", width)
    return lines
