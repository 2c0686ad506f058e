"""A task: a row of SWE-bench, and where its repository comes from."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from rig.files import digest
from rig.study import Section

# Not part of a repository: installers leave bytecode, and history could give the fix away.
LEFT_OUT = ("__pycache__", ".git", ".DS_Store")


class Step(Section):
    """One scripted reply."""

    say: str
    run: str


class Task(Section):
    instance_id: Annotated[str, Field(min_length=1)]
    repo: str
    problem_statement: str
    patch: str = ""
    test_patch: str = ""
    FAIL_TO_PASS: Annotated[list[str], Field(min_length=1)]
    PASS_TO_PASS: list[str] = []
    test_command: str
    log_parser: Literal["unittest", "pytest"] = "unittest"
    walkthrough: list[Step] = []
    tree: Path

    @field_validator("FAIL_TO_PASS", "PASS_TO_PASS", mode="before")
    @classmethod
    def _as_published(cls, tests: Any) -> Any:
        """SWE-bench stores these lists as JSON in a string."""
        return json.loads(tests) if isinstance(tests, str) and tests.startswith("[") else tests

    def fingerprint(self) -> str:
        files = {
            str(name): digest(path.read_bytes())
            for path in self.tree.rglob("*")
            if path.is_file()
            and not set(LEFT_OUT) & set((name := path.relative_to(self.tree)).parts)
        }
        return digest([self.model_dump(exclude={"tree"}, exclude_defaults=True), files])
