"""Chooses among the versions on offer."""

from vercheck.requirement import satisfies
from vercheck.version import sort_key


def newest(versions, requirement=""):
    allowed = [version for version in versions if satisfies(version, requirement)]
    return max(allowed, key=sort_key, default=None)


def updates(current, versions):
    """The versions after the current one, oldest first."""
    return sorted((v for v in versions if sort_key(v) > sort_key(current)), key=sort_key)
