"""Reads tasks in SWE-bench's rows, from a file or from the hub."""

import json
import re
from pathlib import Path
from typing import Any

from rig.core.errors import BadInput
from rig.core.files import read_json_lines, read_text, validate
from rig.workloads.tasks.task import Task

MAX_BYTES = 1_000_000_000
HUB_NAMES = {"verified": "SWE-bench/SWE-bench_Verified", "lite": "SWE-bench/SWE-bench_Lite"}


def read_rows(source: str) -> list[Task]:
    path = Path(source)
    if path.suffix.lower() in (".json", ".jsonl", ".parquet"):
        rows = _from_file(path)
    elif not path.exists() and (
        source.lower() in HUB_NAMES or re.fullmatch(r"[\w-]+/[\w.-]+", source)
    ):
        rows = _from_hub(HUB_NAMES.get(source.lower(), source))
    else:
        rows = []
    if not rows:
        raise BadInput(
            f"no tasks in '{source}': give 'bundled', 'verified', 'lite', a data set on the hub, "
            "a .json, .jsonl or .parquet file, or a folder of tasks."
        )
    return [_task(row, path.parent, f"{source}, row {n}") for n, row in enumerate(rows, 1)]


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


def _from_hub(name: str) -> list[Any]:
    from datasets import load_dataset

    try:
        return list(load_dataset(name, split="test"))
    except (OSError, ValueError) as error:
        raise BadInput(f"there is no folder {name}, and the hub did not give it: {error}") from None


def _task(row: Any, folder: Path, origin: str) -> Task:
    if not isinstance(row, dict):
        raise BadInput(f"{origin} is not an object with a task's fields.")
    fields = {key: value for key, value in row.items() if key in Task.model_fields}
    if row.get("tree"):
        fields["tree"] = (folder / str(row["tree"])).resolve()
        if not fields["tree"].is_dir():
            raise BadInput(f"{origin}: its tree {fields['tree']} is not a folder.")
    if row.get("tree") or row.get("sdist"):
        # The image and its script are of another tree, in which other tests may have passed.
        fields |= {"image": None, "eval_script": None}
        for name in ("FAIL_TO_PASS", "PASS_TO_PASS"):
            if row.get(f"verified_{name}") is not None:
                fields[name] = row[f"verified_{name}"]
    return validate(Task, fields, origin)
