"""What the record says about the machine and the software."""

import platform
from importlib.metadata import version
from typing import Any

import psutil

PACKAGES = ("prefix-rig", "mini-swe-agent", "transformers", "tokenizers", "nvidia-ml-py")


def describe_host() -> dict[str, Any]:
    return {
        "host": platform.node(),
        "platform": platform.platform(),
        "cpus": psutil.cpu_count(),
        "memory_bytes": psutil.virtual_memory().total,
        "python": platform.python_version(),
        "packages": {name: version(name) for name in PACKAGES},
    }
