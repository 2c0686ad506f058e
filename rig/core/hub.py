"""A model's files, on the hub or in a folder."""

import json
import os
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

from rig.core.errors import RigError
from rig.core.files import BUNDLED, cache_folder, read_mapping, read_text, write_whole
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


def model_config(name: str, revision: str | None) -> dict[str, Any]:
    """The language model's part of config.json, which is fetched alone if it is not here."""
    if (folder := local_folder(name, revision)) is None:
        from huggingface_hub import hf_hub_download

        folder = Path(_asking(name, hf_hub_download, "config.json", revision=revision)).parent
    config: dict[str, Any] = json.loads(read_text(folder / "config.json"))
    own = config.get("text_config") or {}
    return _defaults(own or config) | config | own


def _defaults(config: dict[str, Any]) -> dict[str, Any]:
    """What transformers, and so vLLM, fills in. It is kept, since importing that takes seconds."""
    copy = cache_folder() / "configs" / f"{digest([config, version('transformers')])}.json"
    if not copy.is_file():
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # that torch is missing
        from transformers import AutoConfig

        try:
            filled = AutoConfig.for_model(**config).to_dict()
        except Exception:  # a kind of model that it does not know, or a config that it rejects
            filled = {}
        write_whole(copy, json.dumps(filled, default=str))
    return dict(json.loads(copy.read_bytes()))


def known_config(name: str, revision: str | None) -> dict[str, Any] | None:
    """As `model_config`, or else a bundled study's shape of it. It asks no server."""
    if local_folder(name, revision):
        return model_config(name, revision)
    return read_mapping(BUNDLED / "configs/hardware/models.yaml").get(name)


def has_tokenizer(name: str, revision: str | None) -> bool:
    """Whether it is here, or the hub gives it."""
    if (folder := local_folder(name, revision)) and any(folder.glob("tokenizer*")):
        return True
    if Path(name).is_dir():
        return any(Path(name).glob("vocab*"))
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    try:
        get_hf_file_metadata(hf_hub_url(name, "tokenizer_config.json", revision=revision))
    except Exception:  # offline, refused or absent, in the errors of several libraries
        return False
    return True


def weight_bytes(name: str, revision: str | None) -> tuple[int, int]:
    """The size of a model's weights, and how much of that is here. No weight is downloaded."""
    folder = local_folder(name, revision)
    here = {f.name: f.stat().st_size for f in folder.glob("*.safetensors")} if folder else {}
    sizes = here
    if not Path(name).is_dir():
        from huggingface_hub import model_info

        try:
            listed = _asking(name, model_info, revision=revision, files_metadata=True, timeout=10)
            sizes = {file.rfilename: file.size or 0 for file in listed.siblings}
        except RigError:
            if not here:
                raise
    weights = [file for file in sizes if file.endswith(".safetensors") and "/" not in file]
    # Mistral's repositories hold the same weights twice, the second time as "consolidated".
    weights = [file for file in weights if not file.startswith("consolidated")] or weights
    return sum(sizes[file] for file in weights), sum(here.get(file, 0) for file in weights)


def _asking(name: str, question: Callable[..., Any], *args: object, **options: object) -> Any:
    try:
        return question(name, *args, **options)
    except Exception as error:  # its HTTP library's errors share no base with its own
        cause = str(error).partition("\n")[0]
        raise RigError(f"the hub gives no answer about {name}: {cause}") from None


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


def is_on_this_machine(model: str) -> bool:
    """Whether a name is a model's folder, or that of one which has been downloaded."""
    return (folder := local_folder(model, None)) is not None and (folder / "config.json").is_file()
