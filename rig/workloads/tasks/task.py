"""A task: a row of SWE-bench, and where its repository comes from."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from rig.core.ids import digest
from rig.study.settings import Section

# Not part of a repository: installers leave bytecode, and history could give the fix away.
LEFT_OUT = ("__pycache__", ".git", ".DS_Store")


Requirement = Annotated[str, Field(pattern=r"^\w")]  # never an option to pip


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
    log_parser: str = "unittest"
    walkthrough: list[Step] = []
    # Without an image, the repository is a folder or a source release on PyPI:
    tree: Path | None = None
    sdist: Requirement | None = None
    python: Annotated[str, Field(pattern=r"^3\.\d+$")] | None = None
    pip_packages: list[Requirement] = []
    test_command: str = ""
    # With one:
    image: Annotated[str, Field(pattern=r"^\w\S*$")] | None = None
    eval_script: str = ""
    eval_type: Literal["pass_and_fail", "fail_only"] = "pass_and_fail"
    version: str = ""

    @model_validator(mode="after")
    def _can_be_run(self) -> Self:
        if (self.tree or self.sdist) and not self.test_command:
            raise ValueError("'test_command' is missing.")
        if not (self.tree or self.sdist or (self.image and self.eval_script)):
            raise ValueError(
                "it needs 'tree', or 'sdist', or 'image' and 'eval_script'. Older copies of "
                "SWE-bench lack the last two: use the ones named SWE-bench/... on the hub."
            )
        return self

    @field_validator("FAIL_TO_PASS", "PASS_TO_PASS", mode="before")
    @classmethod
    def _as_published(cls, tests: Any) -> Any:
        """SWE-bench stores these lists as JSON in a string."""
        return json.loads(tests) if isinstance(tests, str) and tests.startswith("[") else tests

    def fingerprint(self) -> str:
        files = {}
        for path in self.tree.rglob("*") if self.tree else ():
            name = path.relative_to(self.tree or "")
            if path.is_file() and not set(LEFT_OUT) & set(name.parts):
                files[str(name)] = digest(path.read_bytes())
        return digest([self.model_dump(exclude={"tree"}, exclude_defaults=True), files])
