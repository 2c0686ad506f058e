"""Reads a unified diff, and applies it to a file's lines."""

import re
from collections import defaultdict
from dataclasses import dataclass, field

HUNK = re.compile(r"@@ -(\d+)(?:,(\d+))? \+\d+(?:,(\d+))? @@")


class DoesNotApply(Exception):
    """A file lacks the lines that a hunk expects."""


@dataclass
class Hunk:
    start: int
    """Where the patch says that its old lines begin, from 0."""
    old: list[str] = field(default_factory=list)
    new: list[str] = field(default_factory=list)


def hunks_by_file(patch: str) -> dict[str, list[Hunk]]:
    """By each file's path before the patch. Files that it creates are left out."""
    found: dict[str, list[Hunk]] = defaultdict(list)
    path, lines = "", iter(patch.replace("\r\n", "\n").split("\n"))
    for line in lines:
        if line.startswith("--- "):
            path = _path(line[4:])
        elif header := HUNK.match(line):
            old, new = int(header[2] or 1), int(header[3] or 1)
            # A hunk without old lines gives the line that it follows.
            hunk = Hunk(int(header[1]) - (old > 0))
            while len(hunk.old) < old or len(hunk.new) < new:
                if (body := next(lines, None)) is None:
                    break
                if not body.startswith(("+", "\\")):
                    hunk.old.append(body[1:])
                if not body.startswith(("-", "\\")):
                    hunk.new.append(body[1:])
            found[path].append(hunk)
    return {path: hunks for path, hunks in found.items() if path != "/dev/null"}


def _path(text: str) -> str:
    name = text.split("\t")[0]
    if name.startswith('"'):  # git writes the bytes of unusual names as escapes
        name = name.strip('"').encode().decode("unicode_escape")
        name = name.encode("latin-1", "replace").decode(errors="replace")
    return name.removeprefix("a/")


def patched(lines: list[str], hunks: list[Hunk]) -> list[str]:
    """Each hunk goes to the nearest place that has its old lines, since a source release may have
    them a little earlier or later than the commit that the patch was made for."""
    result, done, shift = [], 0, 0
    for hunk in hunks:
        size = len(hunk.old)
        places = [i for i in range(done, len(lines) + 1) if lines[i : i + size] == hunk.old]
        if not places:
            raise DoesNotApply
        _, at = min((abs(i - hunk.start - shift), i) for i in places)
        result += lines[done:at] + hunk.new
        done, shift = at + size, at - hunk.start
    return result + lines[done:]
