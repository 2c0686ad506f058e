"""Random ids, and hashes of content."""

import ast
import hashlib
import json
from functools import cache
from uuid import uuid4

ID_LENGTH = 12


def new_id() -> str:
    return uuid4().hex[:ID_LENGTH]


def digest(data: object) -> str:
    """A short, stable hash of JSON-like data."""
    return hashlib.sha256(json.dumps(data, sort_keys=True, default=repr).encode()).hexdigest()[:16]


@cache
def code_of(source: str) -> str:
    """Python without comments and layout. A module that does not parse may never be imported."""
    try:
        return ast.unparse(ast.parse(source))
    except SyntaxError:
        return source
