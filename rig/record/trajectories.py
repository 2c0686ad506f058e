"""Attempts' trajectories: a file for each or, in a large prediction, packed into one file.

The arms of a recording share most of their messages, so packing stores each message once a task.
"""

import json
import zlib
from base64 import b64decode, b64encode
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from rig.core.errors import BadInput
from rig.core.files import read_text
from rig.record.proxy_text import Requests
from rig.record.reader import read_lines
from rig.record.schema import Attempt, PackedViews, RequestText

MAX_BYTES = 2_000_000_000


class Packer:
    """Remembers which messages it has written for each task."""

    def __init__(self) -> None:
        self._places: dict[str, dict[int, int]] = defaultdict(dict)

    def pack(self, attempt: Attempt, document: dict[str, Any]) -> PackedViews:
        places, new = self._places[attempt.task], []
        known_items = len(places)

        def place(item: Any) -> int:
            if (key := hash(repr(item))) not in places:
                places[key] = len(places)
                new.append(item)
            return places[key]

        views = document["views"] | {"items": list(map(place, document["views"]["items"]))}
        messages = list(map(place, document["messages"]))
        packed = document | {"views": views, "messages": messages, "info": place(document["info"])}
        data = b64encode(zlib.compress(json.dumps([new, packed]).encode())).decode()
        return PackedViews(
            attempt_id=attempt.attempt_id, task=attempt.task, known_items=known_items, data=data
        )


class Trajectories:
    """Reads those of one folder. It is quickest when a task's attempts are asked for in a row."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._unpacked: dict[str, dict[str, Any]] = {}

    def of(self, attempt: Attempt) -> dict[str, Any]:
        """In mini-swe-agent's format, with `views` added."""
        path = self._folder / str(attempt.trajectory)
        if (
            Path(str(attempt.trajectory)).is_absolute()
            or ".." in Path(str(attempt.trajectory)).parts
        ):
            raise BadInput(
                f"{self._folder} names a trajectory outside itself: {attempt.trajectory}"
            )
        try:
            if attempt.trajectory == RequestText.file:
                return self._relayed.trajectory(attempt.attempt_id)
            if attempt.trajectory != PackedViews.file:
                document: dict[str, Any] = json.loads(read_text(path, MAX_BYTES))
                return document | {"views": document["views"]}
            if attempt.attempt_id not in self._unpacked:
                self._unpacked = dict(self._unpack(attempt.task))
            return self._unpacked[attempt.attempt_id]
        except (ValueError, LookupError, TypeError, zlib.error) as error:
            raise BadInput(f"{path} is damaged or cut off: {error}.") from None

    @cached_property
    def _relayed(self) -> Requests:
        return Requests(self._folder)

    @cached_property
    def _lines(self) -> dict[str, list[PackedViews]]:
        by_task = defaultdict(list)
        for line in read_lines(self._folder, PackedViews):
            by_task[line.task].append(line)
        return by_task

    def _unpack(self, task: str) -> Iterator[tuple[str, dict[str, Any]]]:
        items: list[Any] = []
        for line in self._lines[task]:
            new, document = json.loads(zlib.decompress(b64decode(line.data)))
            items[line.known_items :] = new
            document["views"]["items"] = [items[i] for i in document["views"]["items"]]
            document["messages"] = [items[i] for i in document["messages"]]
            yield line.attempt_id, document | {"info": items[document["info"]]}
