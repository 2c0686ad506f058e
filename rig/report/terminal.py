"""Prints the summary."""

from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from rig.report.findings import about_sweep
from rig.report.plain import plain
from rig.report.sentences import about_the_run, costs, sentence
from rig.report.table import tables

ARMS_PER_TABLE = 5


def plain_console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def print_report(summary: dict[str, Any]) -> None:
    console = plain_console()

    def say(text: str) -> None:
        console.print(plain(text), soft_wrap=True)

    say(f"{summary['study']}: {summary['model']} on {summary['engine'] or 'no engine yet'}")
    say("Counts of attempts and errors are totals; the other figures are means per attempt.")
    found = tables(summary)
    header, *rows = found["table"]
    for first in range(1, len(header), ARMS_PER_TABLE):
        shown = slice(first, first + ARMS_PER_TABLE)
        table = Table(box=box.SIMPLE_HEAD)
        table.add_column(header[0], no_wrap=True)
        for name in header[shown]:
            table.add_column(plain(name), justify="right", overflow="fold")
        for row in rows:
            table.add_row(row[0], *row[shown])
        console.print(table)
    if summary["contrasts"]:
        say(f"Against {summary['baseline']}, with 95% intervals ({summary['intervals']}):")
    for contrast in summary["contrasts"]:
        say(f"{sentence(contrast, summary['source'])}\n  {costs(contrast)}\n")
    if "ranking" in found:
        console.print(_listing(found["ranking"]))
        say(f"* No other arm is both cheaper and smaller at its peak. [{summary['source']}]")
    if "sweep" in found:
        console.print(_listing(found["sweep"]))
    for text in about_sweep(summary):
        say(text)
    for text in about_the_run(summary):
        say(text)
    for attempt in summary["invalid"]:
        reason = str(attempt["reason"]).partition("\n")[0]
        say(f"Invalid, kept but not counted: {attempt['task']} under {attempt['arm']}: {reason}")
    for warning in summary["warnings"]:
        say(f"Warning: {warning}")
    for note in summary["notes"]:
        say(f"Note: {note}")


def _listing(rows: list[list[str]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD)
    for title in rows[0]:
        table.add_column(title, justify="left" if title == "Arm" else "right", overflow="fold")
    for row in rows[1:]:
        table.add_row(*map(plain, row))
    return table
