"""Cuts a repository's Python code into functions and classes."""

import ast
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

TEST_PATH = re.compile(r"(^|/)(tests?/|testing/|test_[^/]*$|conftest\.py$|\.)|_test\.py$")
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


@dataclass(frozen=True)
class Definition:
    path: str
    line: int
    code: str

    @property
    def indexed(self) -> str:
        """Without the line, so that code that only moved keeps its cached vector."""
        return f"{self.path}\n{self.code}"


def definitions_in(root: Path, max_chars: int) -> tuple[list[Definition], int]:
    """The blocks outside tests and hidden folders, and the number of files that do not parse."""
    blocks, unparsed = [], 0
    for file in sorted(root.rglob("*.py")):
        path = file.relative_to(root).as_posix()
        if TEST_PATH.search(path) or file.is_symlink() or not file.is_file():
            continue
        text = file.read_text(encoding="utf-8-sig", errors="replace")
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(text)
        except (SyntaxError, ValueError, RecursionError):
            unparsed += 1
            continue
        lines = text.split("\n")
        for node in _definitions(tree):
            code = "\n".join(lines[node.lineno - 1 : node.end_lineno])
            blocks.append(Definition(path, node.lineno, code[:max_chars]))
    return blocks, unparsed


def _definitions(parent: ast.Module | ast.ClassDef) -> Iterator[ast.stmt]:
    for node in parent.body:
        if isinstance(node, DEFINITIONS):
            yield node
        if isinstance(node, ast.ClassDef):
            yield from _definitions(node)


def as_preload(blocks: list[Definition]) -> str:
    parts = (f"# {block.path}, line {block.line}\n{block.code}\n" for block in blocks)
    return "\n\n<related_code>\n" + "\n".join(parts) + "</related_code>"
