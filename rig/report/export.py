"""Writes the figures and tables as files."""

import csv
import re
from collections.abc import Sequence
from io import StringIO
from pathlib import Path
from typing import Any

from rig.core.files import write_whole
from rig.core.terminal import plain
from rig.record.reader import Record
from rig.report.figures import draw
from rig.report.table import tables
from rig.stats.document import Summary


def export(
    folder: Path,
    summary: Summary,
    attempts: list[dict[str, Any]],
    record: Record,
    folders: Sequence[Path],
) -> None:
    """Markdown has the tables as they are printed. CSV has every figure, unrounded."""
    for name, rows in tables(summary).items():
        write_whole(folder / f"{name}.md", markdown(rows) + f"\nSource: {summary['source']}.\n")
    data = {"arms": summary["arms"], "contrasts": summary["contrasts"], "attempts": attempts}
    for point in summary["sweep"]["points"] if summary["sweep"] else ():
        load = {"rho": point["rho"], "concurrency": point["concurrency"], "blocks": point["blocks"]}
        data.setdefault("sweep_arms", []).extend(load | each for each in point["arms"])
        data.setdefault("sweep_contrasts", []).extend(load | each for each in point["contrasts"])
    for name, items in data.items():
        write_whole(
            folder / f"{name}.csv", _csv([i | {"source": summary["source"]} for i in items])
        )
    for drawing in draw(summary, record, folders, ("png", "svg", "pdf")):
        for form, content in drawing.files.items():
            (folder / f"{drawing.name}.{form}").write_bytes(content)


def markdown(rows: list[list[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        texts = (" ".join(plain(cell).split()) for cell in cells)
        return "| " + " | ".join(re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", t) for t in texts) + " |\n"

    return line(rows[0]) + "| --- " * len(rows[0]) + "|\n" + "".join(map(line, rows[1:]))


def _csv(items: list[dict[str, Any]]) -> str:
    rows = [_flat(item) for item in items]
    writer = csv.DictWriter(text := StringIO(), list({key: 0 for row in rows for key in row}))
    writer.writeheader()
    writer.writerows(rows)
    return "\N{BYTE ORDER MARK}" + text.getvalue()  # without it, Excel does not read UTF-8


def _flat(item: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """One value a cell. An unknown one is empty, and text cannot become a formula."""
    cells: dict[str, Any] = {}
    for key, value in item.items():
        if key.endswith("_ci"):
            value = dict(zip(("low", "high"), value or (None, None), strict=True))
        elif isinstance(value, list):
            value = len(value) if key == "lost_facts" else "; ".join(value)
        if isinstance(value, dict):
            cells |= _flat(value, f"{prefix}{key}.")
        elif isinstance(value, str):
            cells[prefix + key] = "'" * (value.lstrip()[:1] in tuple("=+-@")) + plain(value)
        else:
            cells[prefix + key] = None if value != value else value
    return cells
