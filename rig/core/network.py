"""Tells this machine's own addresses from others."""

import re


def is_loopback(host: str) -> bool:
    """With or without a port. A proxy that the environment names cannot reach such a host."""
    return bool(re.fullmatch(r"(localhost|127(\.\d+){3}|\[?::1\]?)(:\d+)?", host, re.IGNORECASE))
