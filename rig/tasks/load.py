"""Reads task folders. docs/tasks.md describes them."""

from pathlib import Path

from rig.errors import BadInput, unknown
from rig.files import BUNDLED, parse_yaml, read_mapping, read_text, validate
from rig.study import TaskSettings
from rig.tasks.task import Task

# A field may stand in a file of its own, where neither YAML nor an editor disturbs its spaces.
FIELD_FILES = {"problem_statement": "issue.md", "patch": "gold.patch", "test_patch": "test.patch"}


def load_tasks(settings: TaskSettings) -> list[Task]:
    source = BUNDLED / "tasks" if settings.source == "bundled" else Path(settings.source)
    files = sorted(source.glob("task.yaml")) or sorted(source.glob("*/task.yaml"))
    if not files:
        raise BadInput(
            f"no tasks in '{settings.source}': give 'bundled', a folder with a task.yaml, "
            "or a folder of such folders."
        )
    tasks: dict[str, Task] = {}
    for task in (_read_folder(file.parent.resolve()) for file in files):
        if tasks.setdefault(task.instance_id, task) is not task:
            raise BadInput(f"two tasks in {source} have the id '{task.instance_id}'.")
    for wanted in settings.ids:
        if wanted not in tasks:
            raise BadInput(f"tasks.ids: {unknown('task', wanted, tasks)}")
    return [tasks[wanted] for wanted in dict.fromkeys(settings.ids) or tasks]


def _read_folder(folder: Path) -> Task:
    if not (folder / "repo").is_dir():
        raise BadInput(f"the task in {folder} has no repo/ folder.")
    row = {"instance_id": folder.name, "repo": folder.name, "tree": folder / "repo"}
    for field, name in FIELD_FILES.items():
        if (folder / name).is_file():
            row[field] = read_text(folder / name)
    if (script := folder / "walkthrough.yaml").is_file():
        row["walkthrough"] = parse_yaml(read_text(script), str(script))
    return validate(Task, row | read_mapping(folder / "task.yaml"), f"the task in {folder}")
