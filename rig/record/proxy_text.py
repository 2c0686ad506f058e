"""Reads the calls and the text that a proxy recorded.

Each message and each list of tools is stored once, under a key that is its hash. A request is a
list of keys, in which a run that an earlier request also had is stored as a start and a length. An
aside is a call that was billed and is in no conversation's history.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from operator import eq, indexOf
from pathlib import Path
from typing import Any, NamedTuple

from rig.core.messages import MAIN, Aside, Exchange, Request, Usage
from rig.core.overlap import counts_cached_twice, holds_its_cached, input_tokens
from rig.core.servers import Server
from rig.record.logged_calls import BILLED
from rig.record.reader import read_lines
from rig.record.schema import SIDE, Call, Keys, RequestText, Unrecorded
from rig.record.views import pack
from rig.wire.providers import LOCAL, as_served

NO_COUNTS = "the server gave no counts"
BAD_COUNTS = "a count was missing, or more tokens were cached than sent"


class Counted:
    """Holds a recording's calls, and tells which of them its totals can include.

    A call that lacks a count which its model's others have would make the total unknown, so it is
    set apart like one that failed.
    """

    def __init__(self, folder: Path) -> None:
        self.calls = list(read_lines(folder, Call))
        models = {}
        self.servers: dict[str, Server] = {}
        """For each model, what its server first told of itself."""
        for request in read_lines(folder, RequestText):
            models[request.attempt_id, request.call] = request.model
            if request.server:
                self.servers.setdefault(request.model, request.server)
        answered: dict[str | None, list[Call]] = defaultdict(list)
        for call in self.calls:
            call.model = models[str(call.attempt_id), call.call]
            if call.model in self.servers:
                call.model = as_served(call.model, LOCAL)
            if not call.error and call.prompt_tokens is not None:
                answered[call.model].append(call)
        self.taken_as_misses = 0
        self.overlapping = 0
        """How many calls had their cached tokens in the input too, which is corrected here."""
        for calls in answered.values():
            self.taken_as_misses += _fill_in_misses(calls)
            self.overlapping += _correct_overlaps(calls)
        self._most_counts = {
            model: max(map(_number_of_counts, calls)) for model, calls in answered.items()
        }

    def why_not(self, call: Call) -> str | None:
        """Return why a call is left out of the totals, or None if it is in them."""
        if call.error:
            return call.error
        # Calls without any counts are kept only if the whole recording has none.
        least_expected = 1 if self._most_counts else 0
        if _number_of_counts(call) == self._most_counts.get(call.model, least_expected):
            return None
        return NO_COUNTS if call.prompt_tokens is None else BAD_COUNTS


def _fill_in_misses(calls: list[Call]) -> int:
    """Set one model's missing cached counts to 0 where they mean a miss, and return how many.

    Some servers say that nothing was cached by leaving the count out. They are known by giving
    some counts, of which none is 0.
    """
    given = [call.cached_tokens for call in calls if call.cached_tokens is not None]
    if not given or min(given) == 0:
        return 0
    misses = [call for call in calls if call.cached_tokens is None]
    for call in misses:
        call.cached_tokens = 0
    return len(misses)


def _correct_overlaps(calls: list[Call]) -> int:
    """Correct one model's prompts if its server counts cached tokens twice, and return how many."""
    counted = [(call, usage) for call in calls if (usage := usage_of(call))]
    conversations = defaultdict(list)
    for call, usage in counted:
        conversations[call.attempt_id].append(usage)
    if not counts_cached_twice(conversations.values()):
        return 0
    corrected = 0
    for call, usage in counted:
        if holds_its_cached(usage) and input_tokens(usage) < usage.prompt_tokens:
            call.prompt_tokens = input_tokens(usage)
            corrected += 1
    return corrected


def unrecorded(folder: Path) -> int:
    """Return how many calls the proxy could not write.

    Whoever reads the recording must be told, since its totals lack those calls.
    """
    return sum(line.calls for line in read_lines(folder, Unrecorded))


def usage_of(call: Call) -> Usage | None:
    """Return a call's token counts, or None if the server gave none."""
    if call.prompt_tokens is None:
        return None
    return Usage(
        call.prompt_tokens,
        call.cached_tokens,
        call.output_tokens,
        call.written_tokens,
        call.long_written_tokens,
        prefill_s=call.prefill_s,
    )


def was_cut_short(call: Call) -> bool:
    """Tell whether a call failed after the server had given all its counts.

    It has paid for its prompt, which its retry then finds cached. So a bill must include it.
    """
    counts = (call.prompt_tokens, call.cached_tokens, call.output_tokens)
    return bool(call.error) and None not in counts


def _number_of_counts(call: Call) -> int:
    """Return how many of the prompt, cached and output counts are known for a call."""
    usage = usage_of(call)
    if not usage:
        return 0
    counts = [usage.prompt_tokens, usage.cached_tokens, usage.output_tokens]
    return len(counts) - counts.count(None)


def as_copies(keys: list[bytes], earlier: list[bytes]) -> Keys:
    """Return the keys as a line stores them: as runs of the `earlier` ones, where they can be."""
    first_index = {key: index for index, key in reversed(list(enumerate(earlier)))}
    parts: Keys = []
    done = 0
    while done < len(keys):
        start = first_index.get(keys[done])
        if start is None:
            parts.append(keys[done].hex())
            done += 1
            continue
        matches = map(eq, islice(keys, done, None), islice(earlier, start, None))
        # The run ends at the first mismatch, or where either list does.
        length = indexOf(chain(matches, [False]), False)
        parts.append((start, length))
        done += length
    return parts


def _filled_in(parts: Keys | None, earlier: list[str]) -> list[str]:
    """Undo `as_copies`, and return the keys in hexadecimal."""
    keys: list[str] = []
    for part in parts or ():
        if isinstance(part, str):
            keys.append(part)
        else:
            start, length = part
            keys += earlier[start : start + length]
    return keys


class _Answered(NamedTuple):
    call: Call
    request: Request


class Requests:
    """Rebuilds the request of each call in a recording that was answered."""

    def __init__(self, folder: Path) -> None:
        counted = Counted(folder)
        self._why_left_out = counted.why_not
        self._servers = counted.servers
        self._texts: dict[str, Any] = {}
        self._by_attempt: dict[str, list[_Answered]] = defaultdict(list)
        self._side_calls: set[tuple[str | None, int]] = set()
        """The single requests that an agent made beside its conversation."""
        self.without_text = 0
        self.asides: list[Aside] = []

        calls = {(call.attempt_id, call.call): call for call in counted.calls}
        call_counts = Counter((call.attempt_id, call.conversation) for call in counted.calls)
        keys: dict[tuple[str, int | None], list[str]] = {}
        for line in read_lines(folder, RequestText):
            self._texts |= {key: json.loads(text) for key, text in line.texts.items()}
            earlier = [] if line.base is None else keys[line.attempt_id, line.base]
            sent = _filled_in(line.sent, earlier)
            received = _filled_in(line.received, earlier)
            keys[line.attempt_id, line.call] = sent + received
            call = calls.get((line.attempt_id, line.call))
            if call and was_cut_short(call):
                self._add_aside(line, call)
            if call is None or call.error:
                continue
            if not sent:
                self._add_without_text(line, call)
                continue
            is_only_call = call_counts[line.attempt_id, call.conversation] == 1
            if call.conversation.startswith(SIDE) and is_only_call:
                self._side_calls.add((line.attempt_id, line.call))
                self._add_aside(line, call)
            request = self._request(line, call, sent, received)
            self._by_attempt[line.attempt_id].append(_Answered(call, request))

    def _add_without_text(self, line: RequestText, call: Call) -> None:
        """Take in a call that has no stored prompt, so that its counts are kept as an aside."""
        if call.kind == "aside":
            self._by_attempt[line.attempt_id].append(_Answered(call, Request()))
        else:
            self.without_text += 1
            self._by_attempt.setdefault(line.attempt_id, [])
        self._add_aside(line, call)

    def _add_aside(self, line: RequestText, call: Call) -> None:
        """Add a call's counts to `asides`, if it has any.

        Iterating does not yield this call, and it was billed all the same.
        """
        if usage := usage_of(call):
            self.asides.append(Aside(usage, call.model, call.start_s))

    def _request(
        self, line: RequestText, call: Call, sent: list[str], received: list[str]
    ) -> Request:
        """Rebuild a request from the keys that the proxy sent on and, if it edited, received."""

        def prompt(keys: list[str]) -> Request:
            """Return the request that these keys name: first its tools, and then each message."""
            tools, *messages = map(self._texts.__getitem__, keys)
            return Request(messages, tools, salt=line.salt)

        usage = usage_of(call)
        if usage and line.miss_reason:
            usage = replace(usage, miss_reason=line.miss_reason)
        return replace(
            prompt(sent),
            options=line.options,
            origin=(str(call.task), call.call),
            model=call.model,
            # A first call may end before the server has told what it is.
            server=line.server or self._servers.get(line.model),
            first_token_s=call.first_token_s,
            reply=self._texts[line.reply] if line.reply else None,
            usage=usage,
            sent_s=call.start_s,
            end_s=call.end_s,
            unedited=prompt(received) if received else None,
            by_policy=call.kind == "policy",
        )

    def __iter__(self) -> Iterator[Request]:
        """Yield the requests that belong to a conversation, one attempt after another."""
        for call, request in chain.from_iterable(self._by_attempt.values()):
            if request.messages and (call.attempt_id, call.call) not in self._side_calls:
                yield request

    def trajectory(self, attempt_id: str) -> dict[str, Any]:
        """Return an attempt's trajectory, made of the calls that are in its totals.

        A proxy stores no trajectories, so this builds one in the form that a study's readers
        expect.
        """
        calls = [
            answered
            for answered in self._by_attempt[attempt_id]
            if not self._why_left_out(answered.call)
        ]
        views = [
            Exchange(
                request.messages,
                request.tools,
                request.reply,
                salt=request.salt or "",
                conversation=call.conversation,
            )
            for call, request in calls
        ]
        main_requests = [request for call, request in calls if call.conversation == MAIN]
        last = main_requests[-1] if main_requests else calls[-1].request
        history = last.unedited or last
        messages = list(history.messages or ())
        if last.reply:
            messages.append(last.reply)
        names = dict.fromkeys(call.conversation for call, _ in calls if call.conversation != MAIN)
        others = [{"name": name, "info": {"billed": _billed(calls, name)}} for name in names]
        info = {"tools": history.tools, "billed": _billed(calls, MAIN)}
        return {"info": info, "messages": messages, "views": pack(views), "conversations": others}


def _billed(calls: list[_Answered], conversation: str) -> Any:
    """Return what the agent's calls in a conversation were billed for, as `BILLED` stores it."""
    turns = [
        (request.usage, request.model, request.sent_s, request.options)
        for call, request in calls
        if call.conversation == conversation and call.kind == "agent"
    ]
    return BILLED.dump_python((turns, [], False), mode="json")
