from rig.core.messages import Message
from rig.policies.history import History


def self_forget(history: History) -> list[Message]:
    """Give the model a tool to drop or summarize its earlier turns, when it chooses."""
    if not history:
        return history
    turns, state = history.turns, history.state

    def forget(summary: str = "", keep: int = 0) -> str:
        """Drop your earlier turns from your context, all but the last `keep`. The task stays.
        Use it when they have become long and you are done with them. Write all that you will
        still need, from earlier summaries too, in `summary`."""
        # The summary needs no place of its own: it stays in this call, which comes after the cut.
        dropped = max(0, len(turns) - max(0, keep))
        if dropped:
            last = [*turns, len(history)][dropped] - 1
            state["upto"] = max(state.get("upto", 0), history.origin(last))
        return f"Your first {dropped} turns are dropped."

    history.offer(forget)
    first = min(turns, default=len(history))
    return [
        m for i, m in enumerate(history) if i < first or history.origin(i) > state.get("upto", 0)
    ]
