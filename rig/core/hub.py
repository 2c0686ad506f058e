"""A model's files, on the hub or in a folder."""

import time
from pathlib import Path

from rig.core.errors import RigError
from rig.core.ids import digest
from rig.core.terminal import say

OTHER_FORMATS = ["*.onnx", "*.gguf", "*.h5", "*.msgpack", "*.ot", "*.pth", "onnx/*", "openvino/*"]
RATE_LIMIT_WAIT_S = 300
RATE_LIMIT_WAITS = 12


def local_folder(name: str, revision: str | None) -> Path | None:
    """Where the model's files are, if they are here. It asks no server."""
    if Path(name).is_dir():
        return Path(name)
    # The cache's documented layout. The library's own look-up takes a third of a second to import.
    from huggingface_hub.constants import HF_HUB_CACHE

    repository = Path(HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
    ref = repository / "refs" / (revision or "main")
    folder = repository / "snapshots" / (ref.read_text() if ref.is_file() else revision or "main")
    return folder if (folder / "config.json").is_file() else None


def revision_of(name: str, revision: str | None) -> str | None:
    """The commit of a model from the hub. Of a folder, a hash of its config and file sizes."""
    if (folder := local_folder(name, revision)) is None:
        return None
    if folder != Path(name):
        return folder.name
    files = sorted(path for path in folder.iterdir() if path.is_file())
    return digest([p.read_bytes() if p.name == "config.json" else p.stat().st_size for p in files])


def download(name: str, revision: str | None) -> None:
    """Fetch what is missing of a model."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import HfHubHTTPError

    if Path(name).is_dir():
        return
    say(f"Fetching {name}")
    for waits_left in reversed(range(RATE_LIMIT_WAITS)):
        try:
            snapshot_download(name, revision=revision, ignore_patterns=OTHER_FORMATS)
            return
        except (OSError, ValueError, HfHubHTTPError) as error:
            response = getattr(error, "response", getattr(error.__cause__, "response", None))
            if not waits_left or getattr(response, "status_code", None) != 429:
                raise RigError(f"cannot fetch {name}: {error}") from None
        say(f"The hub limits downloads. Waiting {RATE_LIMIT_WAIT_S // 60} minutes.")
        time.sleep(RATE_LIMIT_WAIT_S)
