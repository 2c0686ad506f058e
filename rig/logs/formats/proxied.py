"""A folder that `rig proxy` recorded, which is a request log."""

from collections import Counter
from pathlib import Path

from rig.core.errors import BadInput
from rig.logs.formats import Stored
from rig.logs.requests import log_of
from rig.logs.trace import Trace
from rig.record.proxy_text import Requests, unrecorded
from rig.record.schema import MANIFEST, RequestText


def read_proxied(folder: Path) -> list[Trace]:
    if not (requests := list(recorded := Requests(folder))):
        why = "Was it made with --no-text?" if recorded.without_text else "See rig report."
        raise BadInput(f"{folder} holds no answered call with its text. {why}")
    gaps = Counter({"calls whose text the proxy could not read, left out": recorded.without_text})
    gaps["calls that the proxy could not write down, left out"] = unrecorded(folder)
    return [log_of(requests, gaps, recorded.asides)]


FORMAT = Stored(
    lambda path: (path / MANIFEST).is_file() and (path / RequestText.file).is_file(), read_proxied
)
