"""Words the checks of `rig doctor` and `rig verify`."""

from collections import defaultdict
from typing import Any

from rig.core.terminal import plain


def check_line(check: dict[str, Any]) -> str:
    """Return one check's status, name and detail as a line.

    `rig doctor` prints each as soon as it is made, and `rig verify` prints them together.
    """
    status = "skipped" if check["status"] == "left out" else check["status"]
    return plain(f"{status:9}{check['check']}: {check['detail']}")


def verification_text(verification: dict[str, Any]) -> str:
    """Return a line for each check that `rig verify` made. Those skipped alike share a line."""
    names_by_finding = defaultdict(list)
    for check in verification["checks"]:
        own_line = None if check["status"] == "left out" else check["check"]
        names_by_finding[check["status"], check["detail"], own_line].append(check["check"])
    lines = []
    for (status, detail, _), names in names_by_finding.items():
        lines.append(check_line({"status": status, "check": ", ".join(names), "detail": detail}))
    return "\n".join(lines)


def verification_outcome(verification: dict[str, Any], file: str) -> str:
    """Return whether `rig verify` passed, and where its findings are."""
    if not verification["passed"]:
        return f"Failed. Do not publish the figures that failed. For a bug report, attach {file}."
    if any(check["status"] == "left out" for check in verification["checks"]):
        return f"Passed, but what was skipped is unchecked. The findings are in {file}."
    return f"Passed. The findings are in {file}."
