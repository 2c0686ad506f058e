"""Turns a study's YAML file and the command line's overrides into settings."""

import re
from collections.abc import Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

from rig.core.errors import BadInput, unknown
from rig.core.files import BUNDLED, read_mapping, validate
from rig.settings.policy_text import expand, links
from rig.settings.study import Study

CONFIGS = BUNDLED / "configs"
PATH_KEYS = (
    "model",
    "tokenizer",
    "chat_template",
    "engine.program",
    "tasks.source",
    "tasks.git_host",
    "preload.encoder",
    "prices",
    "profile",
    "card",
)
ENGINE_KEYS = (
    "model",
    "revision",
    "tokenizer",
    "chat_template",
    "chat_template_kwargs",
    "engine",
    "meters",
)


def find_study(name: str | Path) -> Path:
    path = Path(name).expanduser()
    if path.is_file():
        return path
    bundled = {file.stem: file for file in CONFIGS.glob("*.yaml")}
    if str(name) in bundled:
        return bundled[str(name)]
    raise BadInput(f"there is no file {name}, and it is an {unknown('study', str(name), bundled)}")


def load_study(
    name: str | Path, settings: Mapping[str, Any] | None = None, policies: Sequence[str] = ()
) -> Study:
    """Read a study. `settings` override it by dotted key, and `policies` replace its arms.

    A relative path in the file starts at the file's folder; one in an override, at the current one.
    """
    return override(read_study(name), settings or {}, policies, f"study {name}")


def read_study(name: str | Path) -> dict[str, Any]:
    return _read(find_study(name).resolve(), seen=())


def borrowed(name: str, predicting: bool, other_model: bool) -> dict[str, Any]:
    """What recorded turns take from a study: its arms, prices, model and engine."""
    taken = {
        k: v for k, v in read_study(name).items() if k in ("arms", "prices", "card", *ENGINE_KEYS)
    }
    if predicting:
        engine = taken["engine"] = dict(taken.get("engine") or {})
        # The embedded engine hits token by token. A study that names no engine is taken for vLLM.
        if not engine.pop("url", None) and "block_size" not in engine and _is_embedded(engine):
            engine["block_size"] = 1
        for key in ("revision", "tokenizer") if other_model else ():
            taken.pop(key, None)
    return taken


def _is_embedded(engine: Mapping[str, Any]) -> bool:
    own_keys = {"device", "random_weights", "one_pass_replies"}
    return engine["kind"] == "embedded" if "kind" in engine else bool(own_keys & engine.keys())


def override(
    data: dict[str, Any], settings: Mapping[str, Any], policies: Sequence[str], origin: str
) -> Study:
    # A whole section goes first, or it would wipe out the keys that were set inside it.
    for key in sorted(settings, key=lambda key: key.count(".")):
        section, last = _section(data, key)
        section[last] = deepcopy(settings[key])
    if policies:
        data["arms"] = list(policies) if "eager" in policies else ["eager", *policies]
    _anchor(data, Path.cwd())
    _anchor(data, CONFIGS, only="chat_template")
    if isinstance(data.get("arms"), list):
        data["arms"] = [each for arm in data["arms"] for each in _swept(arm)]
    sizes = _section(data, "engine.blocks")[0].get("blocks")
    if isinstance(sizes, list) or "/" in str(sizes):
        swept = sizes if isinstance(sizes, list) else str(sizes).split("/")
        _section(data, "protocol.blocks")[0]["blocks"], data["engine"]["blocks"] = swept, None
    if _section(data, "engine.url")[0].get("url"):
        data["engine"].setdefault("kind", "vllm")
    if unnamable := re.search(r"[^'\"]*\\udc[89a-f][^'\"]*", repr(data)):
        raise BadInput(
            f"{origin}: {unnamable[0]} is not UTF-8, so it cannot be recorded. Rename it."
        )
    return validate(Study, data, origin)


def _swept(arm: Any) -> list[Any]:
    """The arms that one entry stands for. A list under `settings` is a sweep too."""
    if not isinstance(arm, dict) or not isinstance(policy := arm.get("policy"), str):
        return [arm]
    arm, name = dict(arm), arm.get("name") or policy
    if isinstance(arm.get("settings"), dict):
        text = ",".join(
            f"{key}={'/'.join(map(_as_text, value if isinstance(value, list) else [value]))}"
            for key, value in arm.pop("settings").items()
        )
        text = ("," if "=" in links(policy)[-1] else ":") + text
        name, policy = name + text if name == policy else name, policy + text
    arms = expand(policy)
    names = [text for text, _ in expand(str(name))]
    if len(names) != len(arms):
        names = [f"{name}:{label}" for _, label in arms]
    return [arm | {"name": n, "policy": text} for n, (text, _) in zip(names, arms, strict=True)]


def _as_text(value: object) -> str:
    return f"'{value}'" if isinstance(value, str) and set(value) & set(",/+") else str(value)


def _read(path: Path, seen: tuple[Path, ...]) -> dict[str, Any]:
    """A file's settings, laid key by key over those of the study that it `extends`."""
    if path in seen:
        raise BadInput(f"{path} extends itself.")
    data = read_mapping(path)
    _anchor(data, path.parent)
    if (name := data.pop("extends", None)) is None:
        return data
    beside = path.parent / str(name)
    base = _read(find_study(beside if beside.is_file() else str(name)).resolve(), (*seen, path))
    for key, value in data.items():
        both = isinstance(value, dict) and isinstance(base.get(key), dict)
        base[key] = base[key] | value if both else value
    return base


def _section(data: dict[str, Any], key: str) -> tuple[dict[str, Any], str]:
    """The mapping that holds a dotted key, and the key's last part."""
    *parents, last = key.split(".")
    for parent in parents:
        if data.get(parent) is None:
            data[parent] = {}
        if not isinstance(data[parent], dict):
            raise BadInput(f"'{parent}' is {data[parent]!r}, but should hold keys such as '{key}'.")
        data = data[parent]
    return data, last


def _anchor(data: dict[str, Any], folder: Path, only: str | None = None) -> None:
    """Make absolute each value that names something in `folder`; hub names stay as they are."""

    def anchored(text: str) -> str:
        path = folder / Path(text).expanduser()
        return (
            str(path)
            if text not in ("", "bundled", "verified", "lite", "rebench", "vllm") and path.exists()
            else text
        )

    for key in [only] if only else PATH_KEYS:
        section, last = _section(data, key)
        if isinstance(section.get(last), str | Path):
            section[last] = anchored(str(section[last]))
    if only or not isinstance(data.get("arms"), list):
        return
    data["arms"] = [{"policy": arm} if isinstance(arm, str) else arm for arm in data["arms"]]
    for arm in data["arms"]:
        if isinstance(arm, dict) and ".py:" in str(arm.get("policy")):
            arm.setdefault("name", arm["policy"])
            parts = (link.partition(".py:") for link in links(str(arm["policy"])))
            arm["policy"] = "+".join(
                f"{anchored(stem + '.py')}:{rest}" if is_file else stem
                for stem, is_file, rest in parts
            )
