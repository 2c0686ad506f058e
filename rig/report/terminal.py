"""Prints the summary."""

from collections.abc import Iterator

from rich import box
from rich.console import Console
from rich.table import Table

from rig.core.terminal import plain, plain_console
from rig.report.findings import about_sweep
from rig.report.sentences import about_the_run, costs, sentence
from rig.report.table import tables
from rig.stats.document import Summary

ARM_WIDTH = 14
PADDING = 3
PIPED_WIDTH = 160


def print_report(summary: Summary) -> None:
    console = plain_console()
    if not console.is_terminal:
        console.width = PIPED_WIDTH

    def say(text: str) -> None:
        console.print(plain(text), soft_wrap=True)

    say(f"{summary['study']}: {summary['model']} on {summary['engine'] or 'no engine yet'}")
    say("Counts of attempts and errors are totals; the other figures are means per attempt.")
    found = tables(summary)
    for rows in _side_by_side(found["table"], console.width):
        print_table(console, rows, words=rows[0][0])
    if summary["contrasts"]:
        say(f"Against {summary['baseline']}, with 95% intervals ({summary['intervals']}):")
    for contrast in summary["contrasts"]:
        say(f"{sentence(contrast, summary['source'])}\n  {costs(contrast)}\n")
    if "ranking" in found:
        print_table(console, found["ranking"], words="Arm")
        say(f"* No other arm is both cheaper and smaller at its peak. [{summary['source']}]")
    if "sweep" in found:
        print_table(console, found["sweep"], words="Arm")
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


def _side_by_side(rows: list[list[str]], width: int) -> Iterator[list[list[str]]]:
    """The table in parts, each with as many arms as fit."""
    labels = max(len(row[0]) for row in rows)
    each = max(ARM_WIDTH, *(len(cell) for row in rows[1:] for cell in row[1:]))
    fit = max(1, (width - labels - 2 * PADDING) // (each + PADDING))
    for first in range(1, len(rows[0]), fit):
        yield [[row[0], *row[first : first + fit]] for row in rows]


def print_table(console: Console, rows: list[list[str]], words: str) -> None:
    """Titles and arms' names may fold. A number never does: its first line would look whole."""
    table = Table(box=box.SIMPLE_HEAD)
    for title, *cells in zip(*rows, strict=True):
        least = max(map(len, cells))
        table.add_column(
            plain(title),
            justify="left" if title == words else "right",
            overflow="fold",
            no_wrap=title == words != "Arm",
            min_width=ARM_WIDTH if title == words == "Arm" else least,
        )
    for row in rows[1:]:
        table.add_row(*map(plain, row))
    console.print(table, crop=False)
