from rig.core.messages import Message
from rig.core.shell import WHOLE
from rig.policies.frugal import masked_when_it_pays
from rig.policies.history import History


def superseded(history: History, ratio: float = 0.08, expiry_s: float = 0.0) -> list[Message]:
    """Mask a file's read once a later read or edit has outdated it, on `frugal`'s schedule."""
    # For each observation that printed files, those of them that are still current.
    current: dict[int, dict[str, str] | None] = history.state.setdefault("current", {})
    for i in history.observations:
        if history.origin(i) in current:
            continue
        read, written = history.actions[i].files_read, history.actions[i].files_written
        for files in filter(None, current.values()):
            for path, part in list(files.items()):
                if path in written or read.get(path) in (WHOLE, part):
                    del files[path]
        current[history.origin(i)] = read or None
    outdated = [i for i in history.observations if current[history.origin(i)] == {}]
    return masked_when_it_pays(history, outdated, ratio, expiry_s)
