"""The modules of their own that a user's policy imports. They are part of the policy.

They are read once, and run from that text under a package name that no other policy has. So an edit
cannot slip into a run, and two policies may each have a `helpers.py`.
"""

import ast
import builtins
import importlib
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import resolve_name
from pathlib import Path
from pkgutil import iter_modules
from types import ModuleType
from typing import Any

import psutil

from rig.core.files import read_text
from rig.core.ids import digest

INSTALLED = ("site-packages", "dist-packages")
MODULE = re.compile(r"[A-Za-z_][\w.]*")


class OwnModules(MetaPathFinder, Loader):
    """Those beside the policy's file or elsewhere on the path, unless they were installed there."""

    def __init__(self, file: Path, source: str, settings: str) -> None:
        """The `settings` may name a module that the policy chooses as it runs."""
        self._path, self._settings = [str(file.resolve().parent), *sys.path], settings
        self._specs: dict[str, ModuleSpec] = {}
        self._texts: dict[str, str] = {}
        self._read_imports(source, "")
        self._package = f"rig_modules_{digest([self._path[0], self._texts])}"
        self._importlib = ModuleType("importlib")
        vars(self._importlib).update(
            __getattr__=partial(getattr, importlib), import_module=self._import_module
        )
        self.builtins = vars(builtins) | {"__import__": self._import}
        """For the policy's own globals, so that its imports find these modules."""
        if self._specs and self._package not in sys.modules:
            sys.modules[self._package] = package = ModuleType(self._package)
            package.__path__ = []
            sys.meta_path.insert(0, self)

    @property
    def names(self) -> set[str]:
        return set(self._specs)

    @property
    def sources(self) -> dict[str, str]:
        """Each one's text, by the path that it would have beside the policy."""
        return {
            name.replace(".", "/") + ("/__init__.py" if self._is_package(name) else ".py"): text
            for name, text in sorted(self._texts.items())
        }

    def _is_package(self, name: str) -> bool:
        return self._specs[name].submodule_search_locations is not None

    def _read_imports(self, source: str, package: str) -> None:
        for name in self._imported(source, package):
            parts = name.split(".")
            for length in range(1, len(parts) + 1):
                if not self._read(".".join(parts[:length])):
                    break

    def _imported(self, source: str, package: str) -> Iterator[str]:
        """Every name that may be a module's, also from imports inside functions."""
        try:
            nodes = list(ast.walk(ast.parse(source)))
        except SyntaxError:  # running it will say where
            return
        for node in nodes:
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                with suppress(ImportError):
                    module = resolve_name("." * node.level + (node.module or ""), package)
                    yield from (f"{module}.{alias.name}" for alias in node.names)
        if "import_module" in source:  # of any module that a text names, or of one in that package
            texts = [n.value for n in nodes if isinstance(n, ast.Constant) and type(n.value) is str]
            named = (text.strip(".") for text in [*texts, *re.split("[=,]", self._settings)])
            for name in filter(MODULE.fullmatch, named):
                yield name
                folders = name in self._specs and self._specs[name].submodule_search_locations
                yield from (f"{name}.{each.name}" for each in iter_modules(folders or []))

    def _find(self, name: str) -> ModuleSpec | None:
        parent, _, last = name.rpartition(".")
        if name in sys.stdlib_module_names or name == "rig":
            return None
        path = self._specs[parent].submodule_search_locations if parent else self._path
        spec = PathFinder.find_spec(last, list(path)) if path else None
        return spec if spec and _is_own(spec) else None

    def _read(self, name: str) -> bool:
        if name in self._specs:
            return True
        if not (spec := self._find(name)):
            return False
        parent = name.rpartition(".")[0]
        self._specs[name] = spec
        self._texts[name] = read_text(Path(spec.origin)) if spec.origin else ""
        self._read_imports(self._texts[name], name if self._is_package(name) else parent)
        return True

    def _import(
        self,
        name: str,
        globals: Any = None,
        locals: Any = None,
        fromlist: Sequence[str] = (),
        level: int = 0,
    ) -> ModuleType:
        first = name.partition(".")[0]
        if first == "importlib" and not level and (name == first or not fromlist):
            __import__(name, fromlist=fromlist)
            return self._importlib
        if level or first not in self._specs or self._is_the_programs(first):
            return __import__(name, globals, locals, fromlist, level)
        module = __import__(f"{self._package}.{name}", fromlist=fromlist)
        return module if fromlist else sys.modules[f"{self._package}.{first}"]

    def _import_module(self, name: str, package: str | None = None) -> ModuleType:
        name = resolve_name(name, package)
        if (first := name.partition(".")[0]) not in self._specs and self._find(first):
            raise ImportError(f"name '{name}' in the policy or a setting, to make it part of it")
        return self._import(name, fromlist=["__name__"])

    def _is_the_programs(self, name: str) -> bool:
        """Whether the program around the policy shares it, having imported this very code."""
        origin = self._specs[name].origin
        if not origin or getattr(sys.modules.get(name), "__file__", None) != origin:
            return False
        files = (Path(spec.origin) for spec in self._specs.values() if spec.origin)
        return all(file.stat().st_mtime < psutil.Process().create_time() for file in files)

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, _, name = fullname.partition(".")
        if package != self._package or name not in self._specs:
            return None
        spec = ModuleSpec(fullname, self, origin=self._specs[name].origin)
        spec.has_location = spec.origin is not None
        if self._is_package(name):
            spec.submodule_search_locations = list(
                self._specs[name].submodule_search_locations or ()
            )
        return spec

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__.partition(".")[2]
        vars(module)["__builtins__"] = self.builtins
        origin = self._specs[name].origin or name
        exec(compile(self._texts[name], origin, "exec", dont_inherit=True), vars(module))


def _is_own(spec: ModuleSpec) -> bool:
    """A folder without an __init__.py has no origin, and is a package too."""
    place = Path(spec.origin or next(iter(spec.submodule_search_locations or ())))
    if (spec.origin and place.suffix != ".py") or {*INSTALLED} & {*place.parts}:
        return False
    top = place.parent if place.name == "__init__.py" else place
    return top.name not in _installed_in(top.parent)


@cache
def _installed_in(folder: Path) -> set[str]:
    lines = (line for r in folder.glob("*.dist-info/RECORD") for line in read_text(r).splitlines())
    return {re.split("[/,]", line)[0] for line in lines}
