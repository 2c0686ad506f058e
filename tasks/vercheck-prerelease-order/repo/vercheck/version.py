"""The order of versions."""

import re

VERSION = re.compile(r"(\d+)\.(\d+)\.(\d+)(?:-([0-9A-Za-z.-]+))?(?:\+[0-9A-Za-z.-]+)?")


def sort_key(text):
    match = VERSION.fullmatch(text.strip())
    if match is None:
        raise ValueError(f"not a version: {text!r}")
    *numbers, prerelease = match.groups()
    release = tuple(map(int, numbers))
    if prerelease is None:
        return (release, 1, [])
    return (release, 0, prerelease.split("."))
