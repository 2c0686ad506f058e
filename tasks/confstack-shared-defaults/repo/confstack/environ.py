"""A layer made of environment variables."""

import json

PREFIX = "APP_"


def from_environ(environ):
    layer = {}
    for name, text in sorted(environ.items()):
        if not name.startswith(PREFIX):
            continue
        *parents, last = name.removeprefix(PREFIX).lower().split("__")
        section = layer
        for parent in parents:
            section = section.setdefault(parent, {})
        try:
            section[last] = json.loads(text)
        except ValueError:
            section[last] = text
    return layer
