"""Two policies that edit the history once, at call `at`, for one_deletion.py."""

from typing import Any

from rig import History


def delete_middle(history: History, at: int = 40) -> list[dict[str, Any]]:
    """Delete the text of the observation that is halfway to that call."""
    messages = list(history)
    if len(history.turns) >= at - 1 and len(history.observations) > at // 2:
        i = history.observations[at // 2]
        messages[i] = {**messages[i], "content": "(deleted)"}
    return messages


def start_afresh(history: History, at: int = 40, keep: int = 10) -> list[dict[str, Any]]:
    """Keep the task and the last `keep` turns before that call, and all that comes after it."""
    turns = history.turns
    if len(turns) < at - 1:
        return history
    return history[: turns[0]] + history[turns[max(0, at - 1 - keep)] :]
