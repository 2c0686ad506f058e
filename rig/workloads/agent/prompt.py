"""The agent's templates and tools."""

from dataclasses import dataclass
from functools import cache

import minisweagent
from jinja2 import StrictUndefined, Template
from minisweagent.models.utils.actions_toolcall import BASH_TOOL

from rig.core.files import BUNDLED, read_mapping
from rig.core.messages import Tools
from rig.study.settings import AgentSettings

STOCK = {"tool": "swebench.yaml", "text": "swebench_backticks.yaml"}


@dataclass(frozen=True)
class Prompt:
    system: str
    instance: str
    format_error: str
    observation: Template
    tools: Tools


def load_prompt(settings: AgentSettings) -> Prompt:
    return _load(settings.prompt, settings.actions)


@cache
def _load(name: str, actions: str) -> Prompt:
    stock = read_mapping(minisweagent.package_dir / "config/benchmarks" / STOCK[actions])
    system, instance = stock["agent"]["system_template"], stock["agent"]["instance_template"]
    if name != "swebench":
        own = read_mapping(BUNDLED / f"configs/prompts/{name}.yaml")
        system, instance = own["system"][actions], own["instance"]
    return Prompt(
        system=system,
        instance=instance,
        format_error=stock["model"]["format_error_template"],
        observation=Template(stock["model"]["observation_template"], undefined=StrictUndefined),
        tools=[BASH_TOOL] if actions == "tool" else None,
    )
