"""Words what `rig bundle` wrote, and what `rig repeat` is about to run.

A bundle is a zip file of a run, cleaned of secrets, that a reviewer can check or run again.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rig.core.grammar import counted

KINDS = {"keys": "strings that look like API keys or passwords"}


def bundle_text(file: Path, about: dict[str, Any]) -> str:
    """Return what was removed from a bundle, with a caution if it still holds conversations."""
    removed = "; ".join(
        f"{KINDS.get(kind, kind)} ({count:,})" for kind, count in about["removed"].items()
    )
    lines = [f"Wrote {file}. Removed: {removed or 'nothing'}."]
    if about["text"]:
        lines.append(
            "It holds the conversations. Read them before you publish. --no-text leaves them out."
        )
    else:
        lines.append("It holds no conversation. It names each task, and a log by its file's name.")
    if about["needs_inputs"]:
        lines.append("Whoever repeats it must get the logs from you, and name them with --inputs.")
    if cleaned := about["cleaned_recordings"]:
        lines.append(
            f"The removals changed the text of {counted(len(cleaned), 'conversations')}, so a "
            "reviewer's rig repeat will check the token counts of the others only."
        )
    return "\n".join([*lines, *_about_own_tasks(about["own_tasks"])])


def _about_own_tasks(tasks: dict[str, Any] | None) -> Iterator[str]:
    if not tasks:
        return
    if tasks["left_out"]:
        yield (
            f"It lacks your own tasks, since {tasks['left_out']}. Whoever repeats it must get them "
            "from you, and name them with --tasks."
        )
        return
    yield f"It holds your own tasks, with their code and tests: {counted(tasks['files'], 'files')}."
    if tasks["binary_files"]:
        yield f"{counted(tasks['binary_files'], 'files are')} not text, and not checked for keys."
    if tasks["changed_files"]:
        yield f"Cleaning changed {tasks['changed_files']:,} of them, which may change their tests."


def will_run_text(things_to_run: list[str]) -> str:
    """Return the notice that lists the code and commands that repeating a bundle will run.

    A bundle may come from a stranger, so `rig repeat` shows this first. It runs anything that is
    listed only with `--yes`.
    """
    if not things_to_run:
        return "This bundle has no custom policy or command, so only the rig's own code will run."
    return "\n  ".join(["Repeating this bundle will run:", *things_to_run])
