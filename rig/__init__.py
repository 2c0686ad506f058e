"""Measures what a coding agent's context policy costs in prefill, time and energy.

The names in `__all__` are the public API. Everything else may change from release to release.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rig.agent.wrapper import wrap
    from rig.api import run
    from rig.errors import RigError
    from rig.policies.history import History
    from rig.recorded import predict, replay
    from rig.results import Results, load
    from rig.stats.breakeven import breakeven

__all__ = [
    "History",
    "Results",
    "RigError",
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
    "Results": "results",
    "RigError": "errors",
    "breakeven": "stats.breakeven",
    "load": "results",
    "predict": "recorded",
    "replay": "recorded",
    "run": "api",
    "wrap": "agent.wrapper",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'rig' has no attribute '{name}'")
    return getattr(import_module(f"rig.{_HOMES[name]}"), name)
