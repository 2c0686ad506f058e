"""Writes an agent's log line by line, and reads it back."""

import json

from rig.logs.load import load_recordings


def write(path, *values):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(value) + "\n" for value in values))
    return path


def read(path):
    found = load_recordings([path], 10**6, estimate_prefix=False)
    assert found.problems == []
    return found
