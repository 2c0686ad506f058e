"""OpenHands' events: in one file, in an evaluation's output, or a file each in a folder."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from rig.core.errors import BadInput
from rig.logs.builder import Continued, SubAgent, time_of
from rig.logs.formats import Document, Lines, Stored
from rig.logs.formats.openhands import classic, sdk
from rig.logs.trace import Trace
from rig.logs.values import read_values
from rig.wire.parts import Json

EVENT_FILE = re.compile(r"(?:event-)?(\d+)(?:-[\w-]+)?\.json")
EVENT_LISTS = ("history", "trajectory", "events", "items")  # an evaluation's, and the servers'
BESIDE_EVENTS = ("base_state.json", "metadata.json", "event_cache")


def _are_events(values: Any) -> bool:
    first = values[0] if isinstance(values, list) and values else None
    return isinstance(first, dict) and (classic.is_event(first) or sdk.is_event(first))


def _read(events: list[Json], about: Json, whole: Continued) -> list[Trace]:
    """`about` is an evaluation's line, or the state that is saved beside the events."""
    if len({event["id"] for event in events}) < len(events):
        raise ValueError("two events have the same id. Give each conversation a file of its own")
    if events:
        (sdk if sdk.is_event(events[0]) else classic).play(events, about, whole)
    traces = whole.traces(str(about.get("instance_id") or ""))
    if not all(turn.usage for trace in traces for _, turn in trace.calls()):
        return traces  # a count that is left over may be that reply's
    # The agent's own counts also have its summaries and abandoned branches, but not their times.
    known = Counter(each.usage.prompt_tokens for t in traces for each in t.all_as_asides())
    end_s = time_of(events[-1].get("timestamp")) if events else None
    for call in sdk.counted_calls(about).values():
        known[call.usage.prompt_tokens] -= 1
        if known[call.usage.prompt_tokens] < 0:
            traces[-1].asides.append(replace(call, at_s=end_s))
    return traces


class Events:
    def __init__(self) -> None:
        self._events: list[Json] = []

    def feed(self, line: Json) -> None:
        self._events.append(line)

    def traces(self) -> Iterator[Trace]:
        yield from _read(self._events, {}, Continued())


def _events_in(data: Json) -> list[Json]:
    return next((data[key] for key in EVENT_LISTS if _are_events(data.get(key))), [])


def _holds_events(data: Json) -> bool:
    failed_to_start = data.keys() >= {"instance_id", "test_result"} and not data.get("history")
    return failed_to_start or bool(_events_in(data))


def _event_files(folder: Path) -> dict[int, Path]:
    """By their numbers. Empty unless the folder's JSON files are all numbered."""
    named = [(EVENT_FILE.fullmatch(file.name), file) for file in folder.glob("[!.]*.json")]
    numbered = {int(match[1]): file for match, file in named if match}
    return numbered if len(numbered) == len(named) else {}


def _content(file: Path) -> Any:
    return read_values(file, [])[0][1]


def _is_conversation(folder: Path) -> bool:
    if any((folder / name).exists() for name in BESIDE_EVENTS) and (folder / "events").is_dir():
        folder = folder / "events"
    if not (files := _event_files(folder)):
        return False
    try:
        return _are_events([_content(files[min(files)])])
    except BadInput:  # it is reported when the files are read one by one
        return False


def _read_conversation(folder: Path) -> SubAgent:
    events_folder = folder if _event_files(folder) else folder / "events"
    home = events_folder.resolve().parent if events_folder.resolve().name == "events" else folder
    files, state = _event_files(events_folder), home / "base_state.json"
    events = [_content(files[number]) for number in sorted(files)]
    children = filter(_is_conversation, sorted(home.glob("subagents/*")))
    whole = Continued(map(_read_conversation, children))
    whole.gaps["events whose file is missing"] += max(files) + 1 - len(files)
    about = _content(state) if state.is_file() else {}
    traces = _read(events, about | {"instance_id": home.resolve().name}, whole)
    return SubAgent(time_of(events[0].get("timestamp")), traces)


FORMAT = (
    Stored(_is_conversation, lambda folder: _read_conversation(folder).traces),
    Lines(_are_events, Events),
    Document(_holds_events, lambda data: _read(_events_in(data), data, Continued())),
)
