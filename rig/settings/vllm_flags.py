"""Reads a flag from `engine.args`, as vLLM's own parser would."""

from collections.abc import Sequence


def flag(args: Sequence[str], *names: str) -> str | None:
    """The last value given under any of the names, "" for a flag without one, else None."""
    found = None
    for arg, following in zip(args, [*args[1:], "--"], strict=False):
        name, equals, value = arg.partition("=")
        if name.replace("_", "-") in names:
            found = value if equals else "" if following.startswith("--") else following
    return found
