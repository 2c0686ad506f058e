from rig.core.messages import Message
from rig.policies.edits import at_least
from rig.policies.history import Branch, History
from rig.policies.summary import HAND_OVER

NOTES = (
    "Notes on the work so far:\n{}\nYou are number {} of {} who go on from here. Find your own way."
)


def fork(
    history: History,
    every: int = 8,
    ways: int = 3,
    horizon: int = 4,
    length: int = 500,
    check: str = "! git diff --quiet HEAD",
) -> list[Message]:
    """After `every` turns, try `ways` fresh contexts for `horizon` calls each, and keep the best.

    Each works on a copy of the workspace. The best is the first in which the command `check`
    succeeds, and among those one that has submitted. The hidden tests are in no workspace.
    """
    at_least(1, every=every, ways=ways, horizon=horizon, length=length)
    if not history:
        return history
    history.need_agent("a copy of the workspace")
    state, turns = history.state, history.turns
    first = min(turns, default=len(history))
    since = [i for i in range(first, len(history)) if history.origin(i) > state.get("upto", 0)]
    now = [*history[:first], *state.get("notes", []), *(history[i] for i in since)]
    if sum(i in turns for i in since) < every + state.get("won", 0):
        return now
    text = history.ask([*now, {"role": "user", "content": HAND_OVER}], length)
    branches = []
    for way in range(1, ways + 1):
        notes = {"role": "user", "content": NOTES.format(text, way, ways)}
        branches.append(
            history.start([*history[:first], notes], "fork", horizon, copy=True, check=check)
        )
    history.keep(best := max(branches, key=_score))
    won = sum(message["role"] == "assistant" for message in best.messages)
    state.update(notes=[best.messages[first]], upto=history.origin(len(history) - 1), won=won)
    return now


def _score(branch: Branch) -> tuple[bool, bool]:
    return not (branch.check and branch.check.exit_status), branch.submitted
