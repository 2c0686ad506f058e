"""Measures what a coding agent's context policy costs in prefill, time and energy.

The names in `__all__` are the public API. Everything else may change from release to release.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rig.api.apply import apply
    from rig.api.recorded import predict, replay
    from rig.api.results import Results, load
    from rig.api.runs import run
    from rig.core.errors import RigError
    from rig.policies.history import History
    from rig.stats.breakeven import breakeven
    from rig.workloads.agent.wrapper import wrap

__all__ = [
    "History",
    "Results",
    "RigError",
    "apply",
    "breakeven",
    "load",
    "predict",
    "replay",
    "run",
    "wrap",
]

# Imported on first use, so that the command line starts without pandas.
_HOMES = {
    "History": "policies.history",
    "Results": "api.results",
    "RigError": "core.errors",
    "apply": "api.apply",
    "breakeven": "stats.breakeven",
    "load": "api.results",
    "predict": "api.recorded",
    "replay": "api.recorded",
    "run": "api.runs",
    "wrap": "workloads.agent.wrapper",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'rig' has no attribute '{name}'")
    return getattr(import_module(f"rig.{_HOMES[name]}"), name)
