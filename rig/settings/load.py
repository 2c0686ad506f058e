"""Turns a study's YAML file and the command line's overrides into settings.

A *dotted key*, such as `engine.url`, names a setting inside a section. An *arm* is one policy under
test, and a *sweep* is an entry that stands for several values.
"""

import re
from collections.abc import Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

from rig.core.errors import BadInput, unknown
from rig.core.files import BUNDLED, read_mapping, validate
from rig.settings.agent_arms import agents_of, arm_name, chosen_agents, crossed, policies_of
from rig.settings.policy_text import expand, links
from rig.settings.study import USUAL_POLICIES, Study

CONFIGS = BUNDLED / "configs"
# These settings may name a file or a folder.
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
# These values have a meaning of their own, even where a file of that name exists.
NEVER_PATHS = ("", "bundled", "verified", "lite", "rebench", "vllm")
EMBEDDED_ENGINE_KEYS = {"device", "random_weights", "one_pass_replies"}
# Python reads a byte that is not UTF-8 as a lone surrogate, which repr writes as \udc80 to \udcff.
NOT_UTF8_IN_REPR = re.compile(r"[^'\"]*\\udc[89a-f][^'\"]*")


def find_study(name: str | Path) -> Path:
    """Return the file of this name, or else that of the bundled study of this name."""
    path = Path(name).expanduser()
    if path.is_file():
        return path
    bundled = {file.stem: file for file in CONFIGS.glob("*.yaml")}
    if str(name) in bundled:
        return bundled[str(name)]
    raise BadInput(f"there is no file {name}, and it is an {unknown('study', str(name), bundled)}")


def load_study(
    name: str | Path,
    settings: Mapping[str, Any] | None = None,
    policies: Sequence[str] = (),
    agents: Sequence[str] = (),
) -> Study:
    """Read a study. `settings` override it by dotted key. `policies` and `agents` replace its own.

    A relative path in the file starts at the file's folder; one in an override, at the current one.
    """
    return override(read_study(name), settings or {}, policies, f"study {name}", agents)


def read_study(name: str | Path) -> dict[str, Any]:
    """Return a study's settings as its files have them, not yet checked.

    `borrowed` takes only some of them, so they cannot be checked as a whole study here.
    """
    return _read(find_study(name).resolve(), seen=())


def borrowed(name: str, predicting: bool, other_model: bool) -> dict[str, Any]:
    """Return the settings that recorded turns take from a study: arms, prices, model and engine.

    `other_model` says that the user names a model in the place of the study's.

    This serves `--study`, where a log supplies the tasks and the agent's turns. When `predicting`,
    the engine is simulated, so the study's server is not asked.
    """
    wanted = ("arms", "prices", "card", *ENGINE_KEYS)
    settings = {key: value for key, value in read_study(name).items() if key in wanted}
    if agents_of(settings.get("arms")):  # The agent is the one that made the log.
        settings["arms"] = policies_of(settings["arms"])
    if not predicting:
        return settings
    engine = dict(settings.get("engine") or {})
    url = engine.pop("url", None)
    if not url and "block_size" not in engine and _is_embedded(engine):
        engine["block_size"] = 1  # The embedded engine hits token by token.
    settings["engine"] = engine
    # The study's revision and tokenizer belong to its own model.
    if other_model:
        settings.pop("revision", None)
        settings.pop("tokenizer", None)
    return settings


def _is_embedded(engine: Mapping[str, Any]) -> bool:
    """Return whether the settings ask for the embedded engine. With no sign, vLLM is assumed."""
    if "kind" in engine:
        return bool(engine["kind"] == "embedded")
    return not EMBEDDED_ENGINE_KEYS.isdisjoint(engine)


def override(
    data: dict[str, Any],
    settings: Mapping[str, Any],
    policies: Sequence[str],
    origin: str,
    agents: Sequence[str] = (),
) -> Study:
    """Return the study of `data`, with `settings` laid over it.

    Any `policies` or `agents` replace the study's own, and each agent then runs each policy.

    `data` is changed in place. `origin` names it in an error's message.
    """
    # A whole section goes first, or it would wipe out the keys that were set inside it.
    for key in sorted(settings, key=lambda key: key.count(".")):
        section, name = _section(data, key)
        section[name] = deepcopy(settings[key])
    own_agents = agents_of(data.get("arms"))
    if policies:
        # The first arm is the baseline. Unless the user has placed it, that is `eager`, which edits
        # nothing.
        data["arms"] = list(policies) if "eager" in policies else ["eager", *policies]
    _anchor_paths(data, Path.cwd())
    if agents or (policies and own_agents):
        arms = data.get("arms") or [{"policy": policy} for policy in USUAL_POLICIES]
        data["arms"] = crossed(chosen_agents(agents, own_agents), arms)
    # A template that is not in the current folder may be one that the rig ships.
    _anchor_setting(data, "chat_template", CONFIGS)
    if isinstance(data.get("arms"), list):
        data["arms"] = [arm for entry in data["arms"] for arm in _expand_arm(entry)]
    _move_block_sweep(data)
    engine, _ = _section(data, "engine.url")
    if engine.get("url"):
        engine.setdefault("kind", "vllm")
    if not_utf8 := NOT_UTF8_IN_REPR.search(repr(data)):
        raise BadInput(
            f"{origin}: {not_utf8[0]} is not UTF-8, so it cannot be recorded. Rename it."
        )
    return validate(Study, data, origin)


def _move_block_sweep(data: dict[str, Any]) -> None:
    """Move a sweep of `engine.blocks` to `protocol.blocks`, since an engine has only one size."""
    engine, _ = _section(data, "engine.blocks")
    sizes = engine.get("blocks")
    if not isinstance(sizes, list):
        if "/" not in str(sizes):
            return
        sizes = str(sizes).split("/")
    protocol, _ = _section(data, "protocol.blocks")
    protocol["blocks"] = sizes
    engine["blocks"] = None


def _expand_arm(entry: Any) -> list[Any]:
    """Return the arms that one entry stands for. A list under `settings` is a sweep too."""
    if not isinstance(entry, dict) or not isinstance(entry.get("policy"), str):
        return [entry]  # Validation will say what is wrong with it.
    arm = dict(entry)
    policy = arm["policy"]
    name = arm.get("name") or arm_name(arm, policy)
    if isinstance(arm.get("settings"), dict):
        is_named_after_policy = name == arm_name(arm, policy)
        policy = _with_settings(policy, arm.pop("settings"))
        if is_named_after_policy:
            name = arm_name(arm, policy)
    swept = expand(policy)
    policies = [text for text, _ in swept]
    # A name that holds the sweep is expanded with it. Any other gets each arm's label.
    names = [text for text, _ in expand(str(name))]
    if len(names) != len(policies):
        names = [f"{name}:{label}" for _, label in swept]
    return [
        arm | {"name": swept_name, "policy": swept_policy}
        for swept_name, swept_policy in zip(names, policies, strict=True)
    ]


def _with_settings(policy: str, settings: dict[str, Any]) -> str:
    """Return a policy's text with these settings added to the last link of its chain."""
    assignments = []
    for key, value in settings.items():
        values = value if isinstance(value, list) else [value]
        assignments.append(f"{key}={'/'.join(map(_as_text, values))}")
    has_settings = "=" in links(policy)[-1]
    separator = "," if has_settings else ":"
    return policy + separator + ",".join(assignments)


def _as_text(value: object) -> str:
    """Return a value for a policy's text, in quotes if it holds one of that text's separators."""
    if isinstance(value, str) and any(separator in value for separator in ",/+"):
        return f"'{value}'"
    return str(value)


def _read(path: Path, seen: tuple[Path, ...]) -> dict[str, Any]:
    """Return a file's settings, laid key by key over those of the study that it `extends`."""
    if path in seen:
        raise BadInput(f"{path} extends itself.")
    data = read_mapping(path)
    _anchor_paths(data, path.parent)
    base_name = data.pop("extends", None)
    if base_name is None:
        return data
    beside = path.parent / str(base_name)
    base_path = beside if beside.is_file() else find_study(str(base_name))
    merged = _read(base_path.resolve(), (*seen, path))
    for key, value in data.items():
        if isinstance(value, dict) and isinstance(merged.get(key), dict):
            merged[key] = merged[key] | value
        else:
            merged[key] = value
    return merged


def _section(data: dict[str, Any], key: str) -> tuple[dict[str, Any], str]:
    """Return the mapping that holds a dotted key, made if missing, and the key's last part."""
    *parents, last = key.split(".")
    for parent in parents:
        if data.get(parent) is None:
            data[parent] = {}
        if not isinstance(data[parent], dict):
            raise BadInput(f"'{parent}' is {data[parent]!r}, but should hold keys such as '{key}'.")
        data = data[parent]
    return data, last


def _anchor_paths(data: dict[str, Any], folder: Path) -> None:
    """Make absolute each setting and each policy's file that names something in `folder`."""
    for key in PATH_KEYS:
        _anchor_setting(data, key, folder)
    if not isinstance(data.get("arms"), list):
        return
    data["arms"] = [{"policy": arm} if isinstance(arm, str) else arm for arm in data["arms"]]
    for arm in data["arms"]:
        if isinstance(arm, dict) and "agent" in arm:
            arm.setdefault("policy", "eager")
        if isinstance(arm, dict) and ".py:" in str(arm.get("policy")):
            # The name stays as the user wrote it.
            arm.setdefault("name", arm_name(arm, arm["policy"]))
            arm["policy"] = anchored_policy(str(arm["policy"]), folder)


def anchored_policy(policy: str, folder: Path) -> str:
    """Return a policy's text with the whole path of each file that it names in `folder`."""
    return "+".join(_anchored_link(link, folder) for link in links(policy))


def _anchor_setting(data: dict[str, Any], key: str, folder: Path) -> None:
    """Make a dotted key's value an absolute path, in place, if it names something in `folder`.

    It then means the same file from any working folder. The key's section is made if it is missing.
    """
    section, name = _section(data, key)
    if isinstance(section.get(name), str | Path):
        section[name] = _anchored(str(section[name]), folder)


def _anchored_link(link: str, folder: Path) -> str:
    """Return one link of a policy's chain, with its file anchored if it is `file.py:name`."""
    if ".py:" not in link:
        return link
    stem, _, name_and_settings = link.partition(".py:")
    return f"{_anchored(stem + '.py', folder)}:{name_and_settings}"


def _anchored(text: str, folder: Path) -> str:
    """Return the whole path if the text names something in `folder`. Leave a hub's name alone."""
    path = folder / Path(text).expanduser()
    if text not in NEVER_PATHS and path.exists():
        return str(path)
    return text
