"""A task's targets: the blocks that its gold patch touches."""

from collections import defaultdict
from collections.abc import Container
from pathlib import Path

from rig.workloads.localization.diff import DoesNotApply, Hunk, hunks_by_file, patched
from rig.workloads.preload.blocks import Span, block_name, is_source, read_source, spans_in

NO_BLOCK = "its patch touches no function or class of a Python source file"


class NoTargets(Exception):
    """The task cannot be scored. The message says why."""


def source_hunks(patch: str) -> dict[str, list[Hunk]]:
    """The patch's changes to files that can hold blocks. It needs no checkout."""
    return {path: hunks for path, hunks in hunks_by_file(patch).items() if is_source(path)}


def find_targets(root: Path, patch: str) -> dict[str, int]:
    """The blocks whose own code the patch changes or removes, each with the line where it starts.

    A class's own code is what lies outside its methods. A new block cannot be named before the
    patch, so it counts as a change to the class around it, and as none at the top of a file.
    """
    targets = {}
    for path, hunks in source_hunks(patch).items():
        try:
            before = read_source(root / path).split("\n")
            after = patched(before, hunks)
        except (OSError, DoesNotApply):
            raise NoTargets("its patch does not apply to its checkout") from None
        old_spans, new_spans = (spans_in("\n".join(lines)) for lines in (before, after))
        if old_spans is None or new_spans is None:
            raise NoTargets("a file that its patch changes does not parse")
        starts = {span.name: span.line for span in reversed(old_spans)}
        old, new = _own_code(before, old_spans, starts), _own_code(after, new_spans, starts)
        for name in sorted(starts, key=starts.__getitem__):
            if old[name] != new[name]:
                targets[block_name(path, name)] = starts[name]
    if not targets:
        raise NoTargets(NO_BLOCK)
    return targets


def _own_code(lines: list[str], spans: list[Span], names: Container[str]) -> dict[str, list[str]]:
    """Each line that is not blank goes to the innermost block around it that has one of `names`.

    Comparing these, and not the diff's lines, makes it irrelevant where the diff cut its hunks.
    """
    owners: dict[int, str] = {}
    for span in spans:  # a class comes before its methods
        if span.name in names:
            owners |= dict.fromkeys(range(span.first_line, span.last_line + 1), span.name)
    code = defaultdict(list)
    for number, line in enumerate(lines, 1):
        if number in owners and line.strip():
            code[owners[number]].append(line)
    return code
