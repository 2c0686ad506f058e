"""Reads tasks in SWE-bench's rows, from a file or from the hub."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from rig.core.errors import BadInput
from rig.core.files import read_json_lines, read_text
from rig.study.settings import TaskSettings
from rig.workloads.tasks.task import Task, make_task

MAX_BYTES = 1_000_000_000
HUB_NAMES = {  # each with its split
    "verified": ("SWE-bench/SWE-bench_Verified", "test"),
    "lite": ("SWE-bench/SWE-bench_Lite", "test"),
    "rebench": ("nebius/SWE-rebench-V2", "train"),
}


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
