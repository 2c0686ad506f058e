"""Loads the policy that a spec names, such as `mask-5` or `mine.py:short:limit=500`.

A spec is a chain of one or more links, joined by `+`. A link is a function with its settings, and
is either built in or from a user's file. A fingerprint is a hash of what decides a policy's
prompts, by which a stored run is known to have had the same policy.
"""

import inspect
import re
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from types import ModuleType
from typing import Any, cast

from rig.core.errors import BadInput, unknown
from rig.core.files import parse_yaml, read_text
from rig.core.ids import code_of, digest
from rig.core.price import Price
from rig.policies.branching import fold_tools, fork, self_forget, split, subagent
from rig.policies.compact import compact
from rig.policies.hindsight import hindsight
from rig.policies.history import History, Services
from rig.policies.masking import clear, eager, forget, mask, offload, superseded, trim, truncate
from rig.policies.modules import OwnModules
from rig.policies.summary import lean, reset, summary
from rig.policies.thrifty import frugal, thrifty
from rig.policies.via import via
from rig.settings import policy_text

FUNCTIONS: list[Callable[..., Any]] = [
    eager,
    mask,
    compact,
    clear,
    truncate,
    trim,
    offload,
    summary,
    reset,
    forget,
    thrifty,
    frugal,
    superseded,
    lean,
    hindsight,
    via,
    subagent,
    self_forget,
    fork,
    fold_tools,
    split,
]
BUILT_IN = {function.__name__.replace("_", "-"): function for function in FUNCTIONS}
# Raise a policy's number when its output changes. A test holds each number against that output.
VERSIONS = dict.fromkeys(BUILT_IN, 1) | {
    "compact": 2,
    "summary": 3,
    "reset": 3,
    "lean": 2,
    "split": 2,
    "fork": 2,
    "clear": 2,
    "truncate": 2,
    "thrifty": 3,
    "frugal": 3,
    "superseded": 3,
}
SEE_THE_CACHE = (thrifty, frugal, superseded, lean)  # These ask `history.cache`.


@dataclass(frozen=True)
class Link:
    """One function of a policy's chain, with its settings and its code."""

    function: Callable[..., Any]
    settings: dict[str, Any]
    file: Path
    fingerprint: str
    """A hash of the settings, and of a built-in's version or a user's file and modules."""
    load: Callable[[], Callable[..., Any]] | None = None
    """Runs a user's file anew, as it was first read, and returns the function. Others have None."""
    source: str = ""
    modules: dict[str, str] = field(default_factory=dict)
    """The text of each module of their own that a user's file imports, by its path."""

    @property
    def files(self) -> dict[str, str]:
        """Return the text of the policy's file under the key "", and each module's by its path.

        A run saves these in its folder, so that it can be repeated with the same code.
        """
        return {"": self.source} | self.modules

    @property
    def place(self) -> str:
        """Return the file and line at which the function is defined, for an error's message."""
        line = inspect.unwrap(self.function).__code__.co_firstlineno
        return f"{self.file}, line {line}"


@dataclass(frozen=True)
class Policy:
    """One function, or a chain in which each is given what the one before it returned."""

    links: list[Link]

    @property
    def fingerprint(self) -> str:
        """Return a hash of the links in order, by which a stored run's policy is known again."""
        return digest([link.fingerprint for link in self.links])

    @property
    def versions(self) -> dict[str, int]:
        """Return the version of each built-in link, which a run stores for `--live` to check."""
        functions = [link.function for link in self.links]
        return {name: VERSIONS[name] for name, known in BUILT_IN.items() if known in functions}

    @property
    def built_in(self) -> bool:
        """Return whether every link is the rig's own, and so is trusted to change no message in
        place.

        Any other policy is given copies, and is checked more closely.
        """
        return all(link.function in FUNCTIONS for link in self.links)

    @cached_property
    def sees_cache(self) -> bool:
        """Return whether the policy may ask `history.cache`, which costs time to keep current."""
        return not self.built_in or any(link.function in SEE_THE_CACHE for link in self.links)

    @property
    def goes_by_prices(self) -> bool:
        """Return whether other prices may change the prompts, as far as the code shows.

        If so, the prices go into the fingerprint of a run's arm, since the same policy under other
        prices is another arm. A given `ratio` takes the place of the prices.
        """
        for link in self.links:
            if link.function in SEE_THE_CACHE and "ratio" not in link.settings:
                return True
            # A user's code is searched as text, since it cannot be asked what it will do.
            if link.load and any("cache.cost" in text for text in link.files.values()):
                return True
        return False

    def prices_that_matter(self, price: Price) -> list[float]:
        """Return the prices that may change the prompts. Only `lean` weighs the model's output.

        Only these go into an arm's fingerprint, so a change of any other leaves it the same arm.
        """
        prices = [price.plain, price.read, price.write]
        if any(link.function is lean for link in self.links):
            prices.append(price.output)
        return prices

    @property
    def settings(self) -> dict[str, Any]:
        """Return a single link's settings, or those of each link under a key such as `0:mask`.

        A run's manifest records them in this form.
        """
        if len(self.links) == 1:
            return self.links[0].settings
        return {f"{i}:{link.function.__name__}": link.settings for i, link in enumerate(self.links)}


def load_policy(spec: str, ratio: float | None = None, expiry_s: float | None = None) -> Policy:
    """Return the policy that a spec names, or raise BadInput. A user's file is run to load it.

    `ratio` is the read price over the write price, and `expiry_s` the life of a cache's entry. They
    replace a built-in policy's default, where that is a number.
    """
    cache_settings = {"ratio": ratio, "expiry_s": expiry_s}
    return Policy([_link(part, cache_settings) for part in policy_text.links(spec)])


def policy_of(function: Callable[..., Any]) -> Policy:
    """Return the policy for a function that a program hands over. A partial gives the settings.

    This serves `rig.apply`, which stores no run, so the link needs no fingerprint.
    """
    settings = {}
    if isinstance(function, partial):
        settings = function.keywords
        function = function.func
    file = Path(inspect.getfile(inspect.unwrap(function)))
    return Policy([Link(function, settings, file, fingerprint="")])


def describe_built_in() -> list[dict[str, Any]]:
    """Return each built-in policy's name, default settings, and docstring in two parts.

    The `summary` is its first line, and `more` explains the settings that this does not name.
    `rig policies` lists these, and a report's glossary explains its arms with them.
    """
    described = []
    for name, function in BUILT_IN.items():
        summary, _, more = (inspect.getdoc(function) or "").partition("\n")
        described.append(
            {
                "name": name,
                "settings": _settings(name, function, ""),
                "summary": summary,
                "more": " ".join(more.split()),
            }
        )
    return described


def _link(spec: str, cache_settings: dict[str, float | None]) -> Link:
    """Load one link, which is `FILE.py:FUNCTION:SETTINGS` or `NAME:SETTINGS`."""
    if ".py:" in spec or spec.endswith(".py"):
        # With the added colon, a spec that ends at the file's name is split like any other.
        stem, _, after_file = (spec + ":").partition(".py:")
        name, _, settings_text = after_file.removesuffix(":").partition(":")
        file = Path(stem + ".py").expanduser()
        return _user_link(spec, file, name, settings_text)
    return _built_in_link(spec, cache_settings)


def _built_in_link(spec: str, cache_settings: dict[str, float | None]) -> Link:
    """Load a built-in policy. `cache_settings` replace the numeric defaults that the spec leaves.

    A default of None stays, since such a policy takes its prices from `history.cache`.
    """
    name, _, settings_text = spec.partition(":")
    mask_shorthand = re.fullmatch(r"mask-([0-9]+)", name)
    if mask_shorthand:
        name = "mask"
        settings_text = f"keep={mask_shorthand[1]},{settings_text}"
    if name not in BUILT_IN:
        raise _unknown_policy(name)

    function = BUILT_IN[name]
    settings = _settings(spec, function, settings_text)
    for key, value in cache_settings.items():
        has_default = key in settings and key not in settings_text
        if value is not None and has_default:
            settings[key] = value
    _check_settings(spec, function, settings)

    file = Path(inspect.getfile(function))
    fingerprint = digest([name, settings, VERSIONS[name]])
    return Link(function, settings, file, fingerprint, source=read_text(file))


def _unknown_policy(name: str) -> BadInput:
    """Return the error for a mistyped name. It may suggest `mask-K`, with the number typed."""
    number = re.search(r"[0-9]+$", name)
    mask_name = f"mask-{number[0]}" if number else "mask-5"
    problem = unknown("policy", name, [*BUILT_IN, mask_name])
    return BadInput(f"{problem} Your own: FILE.py:FUNCTION.")


def _check_settings(spec: str, function: Callable[..., Any], settings: dict[str, Any]) -> None:
    """Run a built-in policy on an empty history, so that it checks its own settings.

    A bad setting should not have to wait for the engine to start.
    """
    empty_history = History([], actions={}, services=cast(Services, None), state={})
    try:
        function(empty_history, **settings)
    except ValueError as error:
        raise BadInput(f"policy '{spec}': {error}.") from None


def _user_link(spec: str, file: Path, name: str, settings_text: str) -> Link:
    """Load the function `name` from a user's file, with the user's modules that it imports."""
    source = read_text(file)
    path_before = list(sys.path)
    imported_before = set(sys.modules)
    modules = OwnModules(file, source, settings_text)
    function = _user_function(file, source, name, modules)
    if sys.path != path_before:
        # The file has added a folder. Its modules are read while it is still on the path, and
        # then it is taken off, since the next policy must not find it.
        modules = OwnModules(file, source, settings_text)
        sys.path[:] = path_before
        for module_name in modules.names - imported_before:
            sys.modules.pop(module_name, None)

    settings = _settings(spec, function, settings_text)
    module_sources = modules.sources
    file_code = code_of(source)
    module_code = [[path, code_of(text)] for path, text in module_sources.items()]
    fingerprint = digest([name, settings, file_code, *module_code])
    load = partial(_user_function, file, source, name, modules)
    return Link(function, settings, file, fingerprint, load, source, module_sources)


def failure(file: Path, error: BaseException) -> str:
    """Describe an exception, with the last line of `file` that it passed through.

    The line points the user to their own code, even if the exception came from a library.
    """
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if frame.filename == str(file)]
    if lines:
        return f"{file}, line {lines[-1]}: {type(error).__name__}: {error}"
    if isinstance(error, SyntaxError):
        return f"{file}, line {error.lineno}: SyntaxError: {error.msg}"
    return f"{file}: {type(error).__name__}: {error}"


def _user_function(file: Path, source: str, name: str, modules: OwnModules) -> Callable[..., Any]:
    """Run the text of a user's file as a new module, and return its function `name`.

    The file is not imported, so that stale bytecode can never stand in for an edit.
    """
    module = ModuleType(f"rig_policy_{digest(str(file))}")
    vars(module).update(__file__=str(file), __builtins__=modules.builtins)
    sys.modules[module.__name__] = module
    try:
        exec(compile(source, str(file), "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        raise BadInput(f"cannot load the policy: {failure(file, error)}") from None
    functions = {key: value for key, value in vars(module).items() if inspect.isfunction(value)}
    if not name:
        example = next(iter(functions), "FUNCTION")
        raise BadInput(f"name the function too: {file}:{example}")
    if name not in functions:
        raise BadInput(f"{file}: {unknown('function', name, functions)}")
    return functions[name]


def _settings(spec: str, function: Callable[..., Any], text: str) -> dict[str, Any]:
    """Parse `key=value,...` against the function's signature, and fill in its defaults."""
    parameters = list(inspect.signature(function).parameters.values())
    if not parameters:
        raise BadInput(f"policy '{spec}': the function must take the history as an argument.")
    defaults = {
        parameter.name: parameter.default
        for parameter in parameters[1:]  # The first is the history.
        if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
    }
    takes_any_key = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    given = _given_settings(spec, text, defaults, takes_any_key)

    settings: dict[str, Any] = {}
    for key, default in defaults.items():
        if default is inspect.Parameter.empty and key not in given:
            raise BadInput(f"policy '{spec}' needs a value for '{key}'.")
        # Other defaults, such as a compiled pattern, are in the code, and JSON cannot hold them.
        if isinstance(default, str | int | float):
            settings[key] = default
    return settings | given


def _given_settings(
    spec: str, text: str, defaults: dict[str, Any], takes_any_key: bool
) -> dict[str, Any]:
    """Parse `key=value,...`. Each key must be among `defaults`, unless the function takes any."""
    given: dict[str, Any] = {}
    for item in policy_text.split(text, ","):
        if not item.strip():
            continue
        key, _, value = item.partition("=")
        key = key.strip()
        value = value.strip()
        if not value:
            raise BadInput(f"policy '{spec}': write each setting as key=value.")
        if key in given:
            raise BadInput(f"policy '{spec}' sets {key} twice, to {given[key]} and to {value}.")
        if key not in defaults and not takes_any_key:
            raise BadInput(f"policy '{spec}': {unknown('setting', key, defaults)}")
        given[key] = _value(spec, key, value, defaults.get(key))
    return given


def _value(spec: str, key: str, text: str, default: object) -> Any:
    """Read a setting as the type of its default, or as YAML if that is no string or number."""
    if isinstance(default, str):
        is_quoted = text[0] in "'\"" and text[-1] == text[0]
        return text[1:-1] if is_quoted else text

    value = parse_yaml(text, f"policy '{spec}'")
    if isinstance(default, float):
        try:
            return float(text)
        except ValueError:
            raise _wrong_type(spec, key, text, default) from None
    # The types are compared exactly, since a bool is also an int.
    if isinstance(default, int) and type(value) is not type(default):
        raise _wrong_type(spec, key, text, default)
    return value


def _wrong_type(spec: str, key: str, text: str, default: object) -> BadInput:
    """Return the error for a setting that cannot be read as the type of its default."""
    words_by_type: dict[type, str] = {bool: "true or false", int: "a whole number"}
    expected = words_by_type.get(type(default), "a number")
    return BadInput(f"policy '{spec}': {key} must be {expected}, not '{text}'.")
