"""Reads an answer, and scores it by Recall@5."""

import re
from collections.abc import Collection, Sequence

from rig.core.ids import digest
from rig.record.schema import Grade
from rig.study.preload.blocks import block_name

TOP = 5
# The path may start at the workspace's root, and pytest's Class::method is taken for Class.method.
LINE = re.compile(r"(?:(?:/.*?)?/testbed/|\./)?([^:\s]+\.py)::(\w+(?:(?:\.|::)\w+)*)")


def named_blocks(answer: str, targets: Collection[str]) -> list[str] | None:
    """The blocks in their order, or None if any line that is not blank has another form."""
    names = []
    for line in filter(None, map(str.strip, answer.splitlines())):
        if line in targets:  # even with a space in its path, which elsewhere is a sign of prose
            names.append(line)
        elif parts := LINE.fullmatch(line):
            names.append(block_name(parts[1], parts[2].replace("::", ".")))
        else:
            return None
    return names


def recall(names: Sequence[str], targets: Collection[str]) -> float:
    """The share of the targets that are among the first five different names."""
    top = list(dict.fromkeys(names))[:TOP]
    return sum(name in targets for name in top) / len(targets)


def grade_answer(task: str, answer: str, targets: Collection[str]) -> Grade:
    names = named_blocks(answer, targets)
    return Grade(
        task=task,
        patch=digest(answer),
        resolved=None,
        score=recall(names or [], targets),
        reason="malformed answer" if names is None else "scored" if names else "no answer",
        targets=list(targets),
        seconds=0,
    )
