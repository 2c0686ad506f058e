"""Gets a model's tokenizer as transformers builds it, and keeps a copy that loads without it.

vLLM uses AutoTokenizer, whose ids can differ from those of the model's raw tokenizer.json.
Importing transformers takes seconds, so what it builds is cached for each state of the files.
"""

import json
import os
from importlib.metadata import version
from pathlib import Path
from typing import Any

from rig.core.errors import BadInput
from rig.core.files import cache_folder, write_whole
from rig.core.hub import local_folder, model_config
from rig.core.ids import digest

VERSION = 3  # of what _convert returns
PROBE = "def f(x):\n\treturn 12345  # naïve 字\n"


def converted(name: str, revision: str | None) -> dict[str, Any]:
    if (copy := _copy_path(name, revision)) and copy.is_file():
        cached: dict[str, Any] = json.loads(copy.read_bytes())
        return cached
    data = _convert(name, revision)
    if copy := _copy_path(name, revision):
        write_whole(copy, json.dumps(data))
    return data


def _copy_path(name: str, revision: str | None) -> Path | None:
    if (folder := local_folder(name, revision)) is None:
        return None
    files = [p for p in folder.rglob("*") if p.suffix in (".json", ".jinja", ".txt", ".model")]
    state = sorted((str(p.absolute()), p.stat().st_size, p.stat().st_mtime_ns) for p in files)
    return (
        cache_folder() / "tokenizers" / f"{digest([state, VERSION, version('transformers')])}.json"
    )


def _convert(name: str, revision: str | None) -> dict[str, Any]:
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # that torch is missing
    from transformers import AutoConfig, AutoTokenizer

    try:
        auto = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise BadInput(
            f"cannot load the tokenizer of '{name}'. Is it a model on the hub or a folder? "
            f"If a server knows it by another name, set 'tokenizer'. The cause: {error}"
        ) from None
    expected = auto.encode(PROBE, add_special_tokens=False)  # also turns off padding and truncation
    backend = getattr(auto, "backend_tokenizer", None)
    if (
        backend is None
        or auto.split_special_tokens
        or backend.encode(PROBE, add_special_tokens=False).ids != expected
    ):
        raise BadInput(f"'{name}' has a tokenizer that the tokenizers library cannot run alone.")
    try:
        config = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
        described = json.loads(json.dumps(config.get_text_config().to_dict(), default=str))
    except (OSError, ValueError):  # no model, or one that is newer than transformers
        described = model_config(name, revision) if _has_config(name, revision) else {}
    return {
        "tokenizer": backend.to_str(),
        "vocabulary": digest(auto.get_vocab()),
        "chat_template": auto.chat_template,
        "special_tokens": auto.special_tokens_map,
        "end_id": auto.eos_token_id,
        "config": described,
    }


def _has_config(name: str, revision: str | None) -> bool:
    folder = local_folder(name, revision)
    return folder is not None and (folder / "config.json").is_file()
