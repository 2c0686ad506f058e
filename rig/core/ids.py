"""Random ids, and hashes of content."""

import hashlib
import json
from uuid import uuid4

ID_LENGTH = 12


def new_id() -> str:
    return uuid4().hex[:ID_LENGTH]


def digest(data: object) -> str:
    """A short, stable hash of JSON-like data."""
    return hashlib.sha256(json.dumps(data, sort_keys=True, default=repr).encode()).hexdigest()[:16]
