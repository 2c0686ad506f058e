"""Finds a study's tasks. docs/tasks.md describes the sources."""

import re
from collections import defaultdict
from itertools import zip_longest
from pathlib import Path

from rig.core.errors import BadInput, unknown
from rig.core.files import BUNDLED, parse_yaml, read_mapping, read_text
from rig.core.ids import digest
from rig.study.settings import TaskSettings
from rig.workloads.tasks.rows import read_rows
from rig.workloads.tasks.task import Task, make_task

# A field may stand in a file of its own, where neither YAML nor an editor disturbs its spaces.
FIELD_FILES = {"problem_statement": "issue.md", "patch": "gold.patch", "test_patch": "test.patch"}


def load_tasks(settings: TaskSettings) -> list[Task]:
    listed = listed_tasks(settings)
    if settings.ids or not settings.select:
        return listed
    if settings.select > len(listed):
        raise too_few(settings.select, len(listed))
    return balanced(listed, settings.seed)[: settings.select]


def too_few(wanted: int, found: int) -> BadInput:
    return BadInput(
        f"tasks.select is {wanted}, but there are {found} tasks. "
        "To take them all, add --set tasks.select=null."
    )


def listed_tasks(settings: TaskSettings) -> list[Task]:
    """Those of `tasks.ids`, or else all of the source's, less those of `tasks.skip`."""
    source = BUNDLED / "tasks" if settings.source == "bundled" else Path(settings.source)
    files = sorted(source.glob("task.yaml")) or sorted(source.glob("*/task.yaml"))
    found = [_read_folder(file.parent.resolve(), settings) for file in files] or read_rows(settings)
    tasks: dict[str, Task] = {}
    for task in found:
        if tasks.setdefault(task.instance_id, task) is not task:
            raise BadInput(f"two tasks in {settings.source} have the id '{task.instance_id}'.")
    for key, names in (("ids", settings.ids), ("skip", settings.skip)):
        if wrong := [name for name in names if name not in tasks]:
            raise BadInput(f"tasks.{key}: {unknown('task', wrong[0], tasks)}")
    wanted = [name for name in dict.fromkeys(settings.ids) or tasks if name not in settings.skip]
    if not wanted:
        raise BadInput("tasks.skip leaves no task.")
    return [tasks[name] for name in wanted]


def balanced(tasks: list[Task], seed: int) -> list[Task]:
    """One task of each repository in turn, so that every first N are as even as they can be."""
    by_repo = defaultdict(list)
    for task in sorted(tasks, key=lambda task: digest([seed, task.instance_id])):
        by_repo[task.repo].append(task)
    queues = [by_repo[repo] for repo in sorted(by_repo, key=lambda repo: digest([seed, repo]))]
    return [task for turn in zip_longest(*queues) for task in turn if task]


def _read_folder(folder: Path, settings: TaskSettings) -> Task:
    if not (folder / "repo").is_dir():
        raise BadInput(f"the task in {folder} has no repo/ folder.")
    row: dict[str, object] = {
        "instance_id": folder.name,
        "repo": folder.name,
        "tree": folder / "repo",
    }
    for field, name in FIELD_FILES.items():
        if (folder / name).is_file():
            text = read_text(folder / name)
            row[field] = _with_line_ends(text, folder / "repo") if name.endswith(".patch") else text
    if (script := folder / "walkthrough.yaml").is_file():
        row["walkthrough"] = parse_yaml(read_text(script), str(script))
    return make_task(row | read_mapping(folder / "task.yaml"), settings, f"the task in {folder}")


def _with_line_ends(patch: str, repo: Path) -> str:
    """Each changed line ends as the lines of its file do, however an editor saved the patch."""
    lines, crlf, left = patch.split("\n"), False, 0
    for i, line in enumerate(lines):
        if left > 0 and not line.startswith("\\"):
            left -= 1 if line.startswith(("+", "-")) else 2
            unended = "".join(lines[i + 1 : i + 2]).startswith("\\")
            lines[i] = (line or " ") + "\r" if crlf and not unended else line
        elif line.startswith("--- "):
            file = repo / line[4:].split("\t")[0].removeprefix("a/")
            crlf = file.is_file() and b"\r\n" in file.read_bytes()
        elif hunk := re.match(r"@@ -\d+(?:,(\d+))? \+\d+(?:,(\d+))? @@", line):
            left = int(hunk[1] or 1) + int(hunk[2] or 1)
    return "\n".join(lines)
