"""Prints a run's report: in full here, or as the one screen that `one_screen.py` lays out."""

from collections.abc import Iterator

from rich import box
from rich.console import Console
from rich.table import Table

from rig.core.terminal import WIDTH, plain, plain_console
from rig.report.answer.agents import about_agents, about_own_breaks
from rig.report.answer.comparisons import (
    about_caching,
    about_elsewhere,
    about_the_run,
    costs,
    sentence,
)
from rig.report.answer.sweeps import about_sweep
from rig.report.answer.trial import trial_rows
from rig.report.glossary import TERMS, describe_policy, title
from rig.report.tables.text import agents_caption, beside_rank, in_order, tables
from rig.report.terminal.one_screen import brief
from rig.results.document import Summary
from rig.results.figures import figure

# These three widths are in characters.
ARM_WIDTH = 14
COLUMN_PADDING = 3
PIPED_WIDTH = 160
# With more arms than this, only the baseline and the recommended arm are described.
MOST_DESCRIBED_ARMS = 20

Rows = list[list[str]]


def print_report(summary: Summary, details: bool = True) -> None:
    """Print the whole report, or without `details` only as much as fits a screen.

    Output that is piped has no width of its own, and so gets a fixed one.
    """
    console = plain_console()
    if not details:
        width = min(console.width, WIDTH) if console.is_terminal else WIDTH
        screen = "\n".join(brief(summary, width))
        print(plain(screen))
        return
    if not console.is_terminal:
        console.width = PIPED_WIDTH

    rows_by_table = tables(summary)
    _say(console, *_introduction(summary))
    if summary["trial"]:
        print_table(console, trial_rows(summary["trial"]), words="Policy")
    if "agents" in rows_by_table:
        print_table(console, rows_by_table["agents"], words="Arm")
        _say(console, agents_caption(summary), *about_own_breaks(summary), "")
        _say(console, *(f"{paragraph}\n" for paragraph in about_agents(summary)))
    if "ranking" in rows_by_table:
        print_table(console, rows_by_table["ranking"], words="Arm")
        _say(console, *_ranking_legend(summary))
    _say(console, *_comparisons(summary))
    _print_full_table(console, summary, rows_by_table["table"])
    if "sweep" in rows_by_table:
        print_table(console, rows_by_table["sweep"], words="Arm")
    _say(console, *about_sweep(summary), *about_the_run(summary), *_caveats(summary))
    if summary["estimate"]:
        _say(console, f"\n{about_elsewhere(summary['estimate'])}")
        print_table(console, rows_by_table["estimate"], words="Arm")


def _say(console: Console, *texts: str) -> None:
    """Print each text on a line of its own, and leave the wrapping to the terminal."""
    for text in texts:
        console.print(plain(text), soft_wrap=True)


def _introduction(summary: Summary) -> Iterator[str]:
    """Yield the title, the recommendation, the basic terms, and what the arms' policies do."""
    recommendation = summary["recommendation"]
    yield f"{title(summary)} ({summary['engine'] or 'no engine yet'})\n"
    yield f"{recommendation['sentence']}\n"
    for term in ("arm", "attempt", "observation"):
        yield f"{term.capitalize()}: {TERMS[term]}"
    describes_all = len(summary["arms"]) <= MOST_DESCRIBED_ARMS
    for arm in summary["arms"]:
        if describes_all or arm["name"] in (recommendation["arm"], summary["baseline"]):
            yield f"  {arm['name']}: {describe_policy(arm['policy'], summary['as_it_ran'])}"


def _ranking_legend(summary: Summary) -> Iterator[str]:
    """Yield what the ranking's star and columns mean, and then the lead-in to the comparisons."""
    yield f"* No other arm is both cheaper and smaller at its peak. [{summary['source']}]"
    for column in (figure(summary["recommendation"]["by"]), *beside_rank(summary)):
        yield f"{column.label}: {column.meaning}"
    yield f"\n{TERMS['rho_star']}"
    yield f"Against {summary['baseline']}, with 95% intervals ({summary['intervals']}):"


def _comparisons(summary: Summary) -> Iterator[str]:
    """Yield a paragraph on each arm in the ranking's order, and then those on caching."""
    order = [arm["name"] for arm in in_order(summary)]
    contrasts = sorted(summary["contrasts"], key=lambda contrast: order.index(contrast["name"]))
    for contrast in contrasts:
        yield f"{sentence(contrast, summary['source'])}\n  {costs(contrast, summary['prices'])}\n"
    for paragraph in about_caching(summary):
        yield f"{paragraph}\n"


def _print_full_table(console: Console, summary: Summary, rows: Rows) -> None:
    """Print the table of every figure under its caption, in parts if the arms do not fit."""
    caption = "Counts of attempts and errors are totals; the other figures are means per attempt."
    if summary["prices"]:
        caption += f" Costs are in {figure('cost', summary['prices']).unit}."
    _say(console, caption)
    first_heading = rows[0][0]
    for part in _split_to_fit(rows, console.width):
        print_table(console, part, words=first_heading)


def _caveats(summary: Summary) -> Iterator[str]:
    """Yield a line for each invalid attempt, each warning and each note."""
    # A proxy's are single calls that failed, which a warning counts.
    for attempt in [] if summary["proxied"] else summary["invalid"]:
        reason = str(attempt["reason"]).partition("\n")[0]
        yield f"Invalid, kept but not counted: {attempt['task']} under {attempt['arm']}: {reason}"
    for warning in summary["warnings"]:
        yield f"Warning: {warning}"
    for note in summary["notes"]:
        yield f"Note: {note}"


def _split_to_fit(rows: Rows, width: int) -> Iterator[Rows]:
    """Yield the table in parts, each with the labels and as many arms' columns as fit."""
    label_width = max(len(row[0]) for row in rows)
    cell_widths = [len(cell) for row in rows[1:] for cell in row[1:]]
    column_width = max(ARM_WIDTH, *cell_widths) + COLUMN_PADDING
    room = width - label_width - 2 * COLUMN_PADDING
    arms_per_part = max(1, room // column_width)
    for first in range(1, len(rows[0]), arms_per_part):
        yield [[row[0], *row[first : first + arms_per_part]] for row in rows]


def print_table(console: Console, rows: Rows, words: str) -> None:
    """Print rows of which the first is the header. `words` is the heading of the column of text.

    Headings and arms' names may fold. A number never does: its first line would look whole.
    """
    table = Table(box=box.SIMPLE_HEAD)
    for heading, *cells in zip(*rows, strict=True):
        widest_cell = max(map(len, cells))
        is_text = heading == words
        is_arm_names = is_text and heading in ("Arm", "Policy")
        table.add_column(
            plain(heading),
            justify="left" if is_text else "right",
            overflow="fold",
            no_wrap=is_text and not is_arm_names,
            min_width=ARM_WIDTH if is_arm_names else widest_cell,
        )
    for row in rows[1:]:
        table.add_row(*map(plain, row))
    console.print(table, crop=False)
