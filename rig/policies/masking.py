"""Holds the policies that hide or shorten observations (tool results) by a fixed rule.

What a policy remembers between calls is keyed by a message's origin, which is its index in the
unedited history. Plain indexes shift when an earlier policy in a chain drops messages.
"""

from rig.core.messages import Message
from rig.core.touched import WHOLE
from rig.policies import edits
from rig.policies.edits import already_read, at_least, prose_and_command, with_masked
from rig.policies.history import History
from rig.policies.thrifty import masked_when_it_pays

CLEARED = "[This tool result was cleared.]"
SCOPES = ("reasoning", "output", "both")  # `forget` deletes from one of these.


def eager(history: History) -> list[Message]:
    """Show the whole history."""
    return history


def mask(history: History, keep: int = 5, every: int = 1) -> list[Message]:
    """Replace all observations but the last `keep` with a marker.

    With `every` above 1, it waits and masks that many at once, which breaks the cache less often.
    """
    at_least(1, keep=keep, every=every)
    # This is SWE-agent's rule, which counts the task as observation 0 and never masks it.
    count_with_task = len(history.observations) + 1
    count_at_last_step = count_with_task // every * every
    old = history.observations[: max(0, count_at_last_step - keep - 1)]

    old_and_read = already_read(history, old)
    # The published policy masks unread results too. On the agent that it was published with, it
    # must give the same prompts as there.
    if old_and_read == old or _is_mini_swe_agent(history):
        return with_masked(history, old)
    return with_masked(history, old_and_read)


def _is_mini_swe_agent(history: History) -> bool:
    """Return whether the agent is the rig's own mini-swe-agent, or has only bash as that does."""
    has_other_tools = len(history.extras.tools or ()) > 1
    uses_only_bash = all(action.tool == "bash" for action in history.actions.values())
    return history.has_agent or (uses_only_bash and not has_other_tools)


def clear(
    history: History, trigger: int = 100_000, keep: int = 3, at_least: int = 0
) -> list[Message]:
    """Past `trigger` tokens, mask all observations but the last `keep`.

    It does so only if that frees `at_least` tokens.
    """
    edits.at_least(0, trigger=trigger, keep=keep, at_least=at_least)
    prompt = _cleared_before(history, history.state.get("cut", 0))
    old = history.observations[: max(0, len(history.observations) - keep)]
    old = already_read(history, old)
    if not old:
        return prompt
    prompt_tokens = history.prompt_tokens(history.restored(prompt))
    if prompt_tokens <= trigger:
        return prompt

    new_cut = history.origin(old[-1]) + 1
    shorter = _cleared_before(history, new_cut)
    freed_tokens = prompt_tokens - history.prompt_tokens(history.restored(shorter))
    if freed_tokens < max(at_least, 1):
        return prompt
    history.state["cut"] = new_cut
    return shorter


def _cleared_before(history: History, cut: int) -> list[Message]:
    """Return the history with every observation cleared whose origin is before `cut`."""
    messages = list(history)
    for index in history.observations:
        if history.origin(index) < cut:
            messages[index] = {**messages[index], "content": CLEARED}
    return messages


def truncate(history: History, budget: int = 16_000) -> list[Message]:
    """Drop the oldest turns until `budget` tokens are left. The task and the last turn stay."""
    at_least(1, budget=budget)
    turns = history.turns
    if not turns:
        return history
    # A turn that was dropped stays so, even if a later count shows that it would have fitted.
    first_kept_origin = history.state.get("start", 0)
    kept_turns = [turn for turn in turns if history.origin(turn) >= first_kept_origin]
    if not kept_turns:
        kept_turns = [turns[-1]]

    def starting_at(start: int) -> list[Message]:
        return history[: turns[0]] + history[start:]

    def fits(start: int) -> bool:
        return history.prompt_tokens(history.restored(starting_at(start))) <= budget

    start = next(filter(fits, kept_turns), turns[-1])
    history.state["start"] = history.origin(start)
    return starting_at(start)


def trim(history: History, head: int = 1000, tail: int = 1000) -> list[Message]:
    """Cut each observation to its first `head` and last `tail` characters, as it enters."""
    at_least(0, head=head, tail=tail)
    messages = list(history)
    for index in history.observations:
        text = messages[index]["content"]
        omitted_chars = len(text) - head - tail
        note = f"\n[{omitted_chars} characters omitted]\n"
        gets_shorter = omitted_chars > len(note)
        if gets_shorter:
            trimmed = text[:head] + note + text[head + omitted_chars :]
            messages[index] = {**messages[index], "content": trimmed}
    return messages


def offload(history: History, over: int = 2000, preview: int = 500) -> list[Message]:
    """Move an observation of more than `over` characters to a file, and show its path and start.

    The start has `preview` characters.
    """
    at_least(0, preview=preview)
    at_least(preview, over=over)
    messages = list(history)
    path_by_origin = history.state
    for index in history.observations:
        text = messages[index]["content"]
        action = history.actions[index]
        # The agent must get to see what it reads back from an offloaded file.
        if len(text) <= over or "offloaded-" in action.command:
            continue
        origin = history.origin(index)
        if origin not in path_by_origin:
            path_by_origin[origin] = history.save(f"offloaded-{origin}.txt", action.output)
        line_count = len(action.output.splitlines())
        note = f"\n[{line_count} lines in all. Read them in {path_by_origin[origin]}]"
        messages[index] = {**messages[index], "content": text[:preview] + note}
    return messages


def superseded(
    history: History, ratio: float | None = None, expiry_s: float = 0.0
) -> list[Message]:
    """Mask a file's read once a later read or edit has outdated it, when that pays.

    The cache is taken to expire after `expiry_s` seconds, where 0 means never.
    """
    # This maps each observation's origin to the files that it printed and that are still current.
    # None means that it printed no file, and an empty dict that all of them are outdated.
    current_files: dict[int, dict[str, str] | None] = history.state.setdefault("current", {})
    for index in history.observations:
        origin = history.origin(index)
        if origin in current_files:
            continue
        read = history.actions[index].files_read
        written = history.actions[index].files_written
        for earlier_read in current_files.values():
            if earlier_read:
                _remove_outdated(earlier_read, read, written)
        current_files[origin] = read or None
    outdated = [i for i in history.observations if current_files[history.origin(i)] == {}]
    return masked_when_it_pays(history, outdated, ratio, expiry_s)


def _remove_outdated(earlier_read: dict[str, str], read: dict[str, str], written: set[str]) -> None:
    """Remove from an earlier read each file that a later action wrote, or printed again.

    A read maps each path to the part of the file that was printed.
    """
    for path, part in list(earlier_read.items()):
        if path in written or read.get(path) in (WHOLE, part):
            del earlier_read[path]


def forget(
    history: History, scope: str = "both", unit: str = "tokens", amount: int = 50, delay: int = 0
) -> list[Message]:
    """Delete `amount` percent of the `scope` from each turn, once it is `delay` turns old.

    The `scope` is reasoning, output (of tools) or both. With `unit`=tokens, every turn loses the
    last `amount` percent of its scope. With `unit`=turns, `amount` percent of the turns, evenly
    spread, lose their whole scope.
    """
    if scope not in SCOPES:
        raise ValueError(f"scope is {' or '.join(SCOPES)}")
    if unit not in ("tokens", "turns"):
        raise ValueError("unit is tokens or turns")
    if not 0 < amount <= 100:
        raise ValueError("amount is a percentage from 1 to 100")
    at_least(0, delay=delay)

    messages = list(history)
    starts = history.turns
    ends = [*starts[1:], len(history)]
    kept_share = 0 if unit == "turns" else 1 - amount / 100
    for turn in range(len(starts) - delay):
        if unit == "turns" and not _is_deleted_turn(turn, amount):
            continue
        start = starts[turn]
        if scope in ("reasoning", "both"):
            messages[start] = _with_less_reasoning(history, messages[start], kept_share)
        if scope in ("output", "both"):
            _shorten_observations(history, messages, range(start, ends[turn]), kept_share)
    return messages


def _is_deleted_turn(turn: int, percent: int) -> bool:
    """Return whether the turn of this number is among the `percent` of turns that are deleted.

    They are spread evenly, so that a turn's fate never changes as the history grows.
    """
    deleted_before = turn * percent // 100
    deleted_with_this = (turn + 1) * percent // 100
    return deleted_with_this != deleted_before


def _shorten_observations(
    history: History, messages: list[Message], indexes: range, kept_share: float
) -> None:
    """Replace each observation among these indexes of `messages` with the start of its text."""
    for index in indexes:
        if index in history.actions:
            text = history.shorten(messages[index]["content"], kept_share)
            messages[index] = {**messages[index], "content": text or "(deleted)"}


def _with_less_reasoning(history: History, reply: Message, kept_share: float) -> Message:
    """Return the reply with its thinking and its prose shortened. Its commands stay whole."""
    prose, command = prose_and_command(reply)
    shorter = {**reply, "content": history.shorten(prose, kept_share) + command}
    if reply.get("reasoning"):
        shorter["reasoning"] = history.shorten(reply["reasoning"], kept_share)
    return shorter
