"""What the record says about the machine and the software."""

import json
import platform
from importlib.metadata import PackageNotFoundError, distributions, version
from typing import Any

import psutil

from rig.core.files import BUNDLED
from rig.core.process import run_command

PACKAGES = ["prefix-rig", "mini-swe-agent", "transformers", "tokenizers", "nvidia-ml-py"]
PACKAGES += ["swebench", "sentence-transformers"]


def describe_host() -> dict[str, Any]:
    return {
        "host": platform.node(),
        "platform": platform.platform(),
        "cpus": psutil.cpu_count(),
        "memory_bytes": psutil.virtual_memory().total,
        "python": platform.python_version(),
        "rig_commit": _commit(),
        "packages": {name: _version(name) for name in PACKAGES},
    }


def _commit() -> str | None:
    """Of a clone, with "-dirty" if it was edited, or of an installation from a git URL."""
    if (BUNDLED / ".git").exists():
        described = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        found = run_command(described, 10, cwd=BUNDLED)
        return None if found.exit_status else found.output.strip()
    texts = (found.read_text("direct_url.json") for found in distributions(name="prefix-rig"))
    origin = json.loads(next(filter(None, texts), "{}"))
    commit: str | None = origin.get("vcs_info", {}).get("commit_id")
    return commit


def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:  # an extra, or a clone that was not installed
        return None
