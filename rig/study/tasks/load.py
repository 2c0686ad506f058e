"""Finds a study's tasks. docs/tasks.md describes the sources."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import zip_longest
from pathlib import Path
from typing import Any

from rig.core.errors import BadInput, unknown
from rig.core.files import BUNDLED, parse_yaml, read_json_lines, read_mapping, read_text
from rig.core.grammar import counted
from rig.core.ids import digest
from rig.settings.study import TaskSettings
from rig.study.tasks.task import Task, make_task

# A field may stand in a file of its own, where neither YAML nor an editor disturbs its spaces.
FIELD_FILES = {"problem_statement": "issue.md", "patch": "gold.patch", "test_patch": "test.patch"}
MAX_BYTES = 1_000_000_000
HUB_NAMES = {  # each with its split
    "verified": ("SWE-bench/SWE-bench_Verified", "test"),
    "lite": ("SWE-bench/SWE-bench_Lite", "test"),
    "rebench": ("nebius/SWE-rebench-V2", "train"),
}


def load_tasks(settings: TaskSettings) -> list[Task]:
    listed = listed_tasks(settings)
    if settings.ids or not settings.select:
        return listed
    if settings.select > len(listed):
        raise too_few(settings.select, len(listed))
    return balanced(listed, settings.seed)[: settings.select]


def too_few(wanted: int, found: int) -> BadInput:
    return BadInput(
        f"tasks.select is {wanted}, but the source has {counted(found, 'tasks')}. "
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


def read_rows(settings: TaskSettings) -> list[Task]:
    source, path = settings.source, Path(settings.source)
    rows: Iterable[Any] = []
    if path.suffix.lower() in (".json", ".jsonl", ".parquet"):
        rows = _from_file(path)
    elif not path.exists() and (
        source.lower() in HUB_NAMES or re.fullmatch(r"[\w-]+/[\w.-]+", source)
    ):
        name, split = HUB_NAMES.get(source.lower(), (source, "test"))
        rows = _from_hub(name, settings.split or split)
    tasks = [
        _task(row, settings, f"{source}, row {number}")
        for number, row in enumerate(rows, 1)
        if settings.kind == "patch" or _in_python(row)
    ]
    if not tasks:
        raise BadInput(
            f"no tasks in '{source}': give 'bundled', 'verified', 'lite', 'rebench', a data set on "
            "the hub, a .json, .jsonl or .parquet file, or a folder of tasks."
        )
    return tasks


def _in_python(row: Any) -> bool:
    """SWE-rebench V2 has many languages, and a column that names each row's."""
    return not isinstance(row, dict) or str(row.get("language") or "python").lower() == "python"


def _from_file(path: Path) -> list[Any]:
    try:
        if path.suffix.lower() == ".parquet":
            import pyarrow.parquet

            return list(pyarrow.parquet.read_table(path).to_pylist())
        text = read_text(path, MAX_BYTES)
        if path.suffix.lower() == ".jsonl":
            return [row for _, row in read_json_lines(path, text)]
        data = json.loads(text)
    except (ValueError, OSError) as error:
        raise BadInput(f"cannot read {path}: {error}") from None
    return data if isinstance(data, list) else [data]


def _from_hub(name: str, split: str) -> Iterable[Any]:
    from datasets import load_dataset

    try:
        rows: Iterable[Any] = load_dataset(name, split=split)
    except (OSError, ValueError) as error:
        raise BadInput(f"there is no folder {name}, and the hub did not give it: {error}") from None
    return rows


def _task(row: Any, settings: TaskSettings, origin: str) -> Task:
    if not isinstance(row, dict):
        raise BadInput(f"{origin} is not an object with a task's fields.")
    fields = {key: value for key, value in row.items() if key in Task.model_fields}
    if row.get("tree"):
        fields["tree"] = (Path(settings.source).parent / str(row["tree"])).resolve()
        if not fields["tree"].is_dir():
            raise BadInput(f"{origin}: its tree {fields['tree']} is not a folder.")
    if row.get("tree") or row.get("sdist"):
        # The image and its script are of another tree, in which other tests may have passed.
        fields |= {"image": None, "eval_script": None}
        for name in ("FAIL_TO_PASS", "PASS_TO_PASS"):
            if row.get(f"verified_{name}") is not None:
                fields[name] = row[f"verified_{name}"]
    return make_task(fields, settings, origin)
