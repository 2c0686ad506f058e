"""One agent at work on one task."""

from typing import Any

from minisweagent.agents.default import DefaultAgent

from rig.study.settings import AgentSettings
from rig.workloads.agent.branches import Branches
from rig.workloads.agent.environment import Environment
from rig.workloads.agent.model import Model
from rig.workloads.agent.prompt import load_prompt
from rig.workloads.agent.script import script_for
from rig.workloads.base import Converse
from rig.workloads.tasks.task import Task
from rig.workloads.tasks.workspace import TESTBED, Workspace


class AgentEpisode:
    def __init__(
        self, settings: AgentSettings, task: Task, workspace: Workspace, converse: Converse
    ) -> None:
        prompt = load_prompt(settings)
        self._task = task
        live = settings.replies == "live"
        self.conversation = converse(save_file=workspace.put) if live else converse()
        self._preload = self.conversation.view.preload
        self._model = Model(settings, self.conversation, script_for(settings, task))
        self._environment = Environment(workspace, settings.command_timeout_s, self._model.run_tool)
        self.conversation.agent = Branches(settings, self._model, self._environment, workspace)
        self.conversation.view.has_agent = settings.actions == "tool"
        # A script never uses the path, and a temporary one would make its counts vary.
        place = workspace.root if live else TESTBED
        self._agent = DefaultAgent(
            self._model,
            self._environment,
            system_template=prompt.system,
            instance_template=prompt.instance.replace(TESTBED, place).rstrip("\n") + "{{preload}}",
            step_limit=settings.max_calls,
            wall_time_limit_seconds=settings.max_seconds,
            cost_limit=0,
        )
        self.patch = ""

    @property
    def tool_s(self) -> float:
        return self._environment.tool_s

    @property
    def format_errors(self) -> int:
        return self._model.format_errors

    def play(self) -> str:
        """Work until the agent submits or is stopped, and give its exit status."""
        ending = self._agent.run(self._task.problem_statement, preload=self._preload)
        self.patch = ending["submission"]
        return str(ending["exit_status"])

    def trajectory(self) -> dict[str, Any]:
        return self._agent.serialize({"info": {"preload": self._preload}})
