"""The policies that put a shorter text in the place of old turns."""

import re
from collections.abc import Callable
from itertools import takewhile

from rig.core.messages import Action, Message
from rig.core.touched import pipelines, prints
from rig.policies.edits import at_least, prose_and_command
from rig.policies.history import History

SOURCE_FILE = re.compile(
    r"\.(py[ix]?|[ch](pp|xx)?|cc|cs|cu|go|java|[cm]?[jt]sx?|kt|lua|php|pl|rb|rs|scala|sh|swift)$"
)
COMPLAINTS = (
    "Tool call error",
    "Format error",
    "Please always provide EXACTLY",
    "Your previous response",
)
SUMMARIZE = "Summarize the work so far: what was tried, what was found and what is left to do."
EXACT = " Keep every path, identifier, number and error message exactly as it appeared."
OUTPUT_PRICE = 5  # of a token that the model writes, over that of one that it is sent
HAND_OVER = (
    "Someone who has only the task will now take over. Write handover notes: what you changed, "
    "what you know, and the next steps."
)


def compact(history: History, chars: int = 600) -> list[Message]:
    """After the first source read, keep the task without its preload, and all from that turn."""
    at_least(0, chars=chars)
    read = _first_read(history)
    if read is None or min(history.turns, default=read) >= read:
        return history
    turn = max(i for i in range(read) if history[i]["role"] == "assistant")
    # Some agents send their context as a user's message, before that of the task.
    opening = [
        {**message, "content": message["content"].removesuffix(history.preload)}
        for message in takewhile(
            lambda message: not _is_format_error(message), history[: history.turns[0]]
        )
    ]
    return [*opening, _shortened(history[turn], chars), *history[turn + 1 :]]


def _is_format_error(message: Message) -> bool:
    """mini-swe-agent leaves out a reply that it cannot parse, and keeps only its complaint."""
    return message["role"] == "user" and str(message["content"]).startswith(COMPLAINTS)


def _first_read(history: History) -> int | None:
    # Each command is parsed once an attempt, not once a call.
    verdicts = history.state
    for i in history.observations:
        if (key := history.origin(i)) not in verdicts:
            verdicts[key] = is_source_read(history.actions[i])
        if verdicts[key]:
            return i
    return None


def _shortened(message: Message, chars: int) -> Message:
    text = message["content"]
    if len(text) > chars:
        prose, command = prose_and_command(message)
        text = prose[: max(0, chars - len(command))] + command
    reasoning = {"reasoning": message["reasoning"][:chars]} if message.get("reasoning") else {}
    return {**message, "content": text, **reasoning}


def is_source_read(action: Action) -> bool:
    """Whether an action printed a source file, and not a search or count of it, or a write."""
    # A log may lack the exit status. Output is then the only evidence of success.
    if action.exit_status or not action.output.strip():
        return False
    return any(map(SOURCE_FILE.search, action.files_read)) or any(
        all(map(prints, stages)) and any(map(SOURCE_FILE.search, stages[0][1:]))
        for stages in pipelines(action.command)
    )


def summary(
    history: History, trigger: int = 16_000, keep: int = 2, length: int = 500, exact: bool = False
) -> list[Message]:
    """Past `trigger` tokens, let the model summarize all turns but the last `keep`."""
    request = SUMMARIZE + (EXACT if exact else "")
    return _condensed(history, trigger, keep, length, request, "A summary of the earlier work:")


def reset(history: History, trigger: int = 16_000, length: int = 500) -> list[Message]:
    """Past `trigger` tokens, start afresh with the task and the agent's handover notes."""
    return _condensed(history, trigger, 0, length, HAND_OVER, "Notes on the work so far:")


def lean(history: History, keep: int = 2, length: int = 600, doubt: float = 0.5) -> list[Message]:
    """Let the model summarize all turns but the last `keep`, when that pays on this cache.

    `doubt` is the share of the summarized text that the agent is expected to read again.
    """
    at_least(0, doubt=doubt)

    def pays(now: list[Message], then: list[Message], freed: int) -> bool:
        # Old turns cost rent at every call. Buy once the rent has reached the price of a summary.
        before = history.cache.outlook(now)
        plain, read, write = before.prices
        history.state["rent"] = rent = history.state.get("rent", 0) + read * freed
        price = (OUTPUT_PRICE * plain + write) * length + write * doubt * freed + before.cost
        return bool(rent >= price and rent >= price + history.cache.cost(then))

    request = SUMMARIZE + EXACT
    return _condensed(history, 0, keep, length, request, "A summary of the earlier work:", pays)


def _condensed(
    history: History,
    trigger: int,
    keep: int,
    length: int,
    request: str,
    title: str,
    pays: Callable[[list[Message], list[Message], int], bool] = lambda *_: True,
) -> list[Message]:
    at_least(0, trigger=trigger, keep=keep)
    at_least(1, length=length)
    if not (turns := history.turns):
        return history
    state, opening = history.state, history[: turns[0]]
    since = [i for i in range(turns[0], len(history)) if history.origin(i) > state.get("upto", -1)]
    start = since[0] if since else len(history)
    now: list[Message] = opening + state.get("notes", []) + history[start:]
    end = turns[-min(keep, len(turns))] if keep else len(history)
    # A summary that is longer than what it replaces would be asked for again at every call.
    freed = sum(map(history.tokens, history[start:end])) - length
    if freed <= 0 or (size := sum(map(history.tokens, now))) <= state.get("until", trigger):
        return now
    if not pays(now, opening + history[end:], freed):
        return now
    # The request ends the prompt that the engine has cached, so only the request is new to it.
    text = history.ask([*now, {"role": "user", "content": request}], length)
    if not text.strip():  # the history stays, and the model is asked again once it has grown
        state["until"] = size * 1.25
        return now
    state["until"], state["rent"] = trigger, 0
    state["notes"] = [{"role": "user", "content": f"{title}\n{text}"}]
    state["upto"] = history.origin(end - 1)
    return [*opening, *state["notes"], *history[end:]]
