from rig.policies.edits import at_least, masked, with_masked
from rig.policies.history import History, Message


def thrifty(history: History, keep: int = 5, ratio: float = 0.08) -> list[Message]:
    """Mask all but the last `keep` observations, when that pays at this read-to-write `ratio`.

    Old observations cost rent: they are read again at every call. Masking them costs a rewrite of
    everything behind the first edit. Costs here are in tokens at the write price.
    """
    at_least(1, keep=keep)
    if not 0 <= ratio <= 1:
        raise ValueError("ratio must be between 0 and 1")
    state, old = history.state, history.observations[:-keep]
    done = [i for i in old if history.origin(i) < state.get("cut", 0)]
    stale = old[len(done) :]
    if not stale:
        return with_masked(history, done)
    freed = sum(history.tokens(history[i]) - history.tokens(masked(history[i])) for i in stale)
    state["rent"] = state.get("rent", 0) + ratio * freed
    # What came after the last reply is written now in any case.
    cached = [history.tokens(message) for message in history[: max(history.turns, default=0) + 1]]
    rewrite = (1 - ratio) * (sum(cached[stale[0] :]) - freed)
    # Text among the stale observations is rewritten once, whenever the edit comes. Only the recent
    # turns are a price that each further edit pays again, and so only they set the rhythm.
    recent = (1 - ratio) * sum(cached[stale[-1] + 1 :])
    # The attempt may end before an edit has paid. The best guess is that it is halfway through.
    pays = ratio * freed * len(history.turns) >= rewrite
    if state["rent"] < recent or not pays:
        return with_masked(history, done)
    state["cut"], state["rent"] = history.origin(old[-1]) + 1, 0
    return with_masked(history, old)
