"""mini-swe-agent's Model protocol, over a conversation: one query is exactly one request."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from minisweagent.exceptions import FormatError, InterruptAgentFlow
from minisweagent.models.utils.actions_text import parse_regex_actions
from minisweagent.models.utils.actions_toolcall import parse_toolcall_actions

from rig.calls.conversation import Conversation
from rig.core.clock import now_s
from rig.core.messages import Action, Message
from rig.engines.base import ContextOverflow, Reply
from rig.policies.guard import OutOfTime
from rig.study.settings import AgentSettings
from rig.workloads.agent.prompt import load_prompt
from rig.workloads.agent.script import scripted_reply
from rig.workloads.tasks.task import Step

TEXT_ACTION = r"```mswea_bash_command\s*\n(.*?)\n```"


class Model:
    def __init__(
        self, settings: AgentSettings, conversation: Conversation, script: Sequence[Step]
    ) -> None:
        self.config = settings
        self.format_errors = 0
        self._conversation = conversation
        self._script = enumerate(script, 1)
        self._prompt = load_prompt(settings)

    def query(self, messages: list[Message], **_: Any) -> Message:
        try:
            message, reply = self._ask(messages)
        except ContextOverflow as overflow:
            raise _ending("ContextOverflow", str(overflow)) from None
        except OutOfTime as late:
            raise _ending("TimeExceeded", str(late)) from None
        usage = {
            "prompt_tokens": reply.prompt_tokens,
            "completion_tokens": reply.output_tokens,
            "prompt_tokens_details": {"cached_tokens": reply.cached_tokens},
        }
        try:
            actions = self._actions(message, reply.finish_reason)
        except FormatError as error:
            # The agent leaves this reply out of the history, so it is kept here.
            self.format_errors += 1
            choice = {"message": message, "finish_reason": reply.finish_reason}
            error.messages[0]["extra"]["response"] = {"usage": usage, "choices": [choice]}
            raise
        extra = {"actions": actions, "response": {"usage": usage}, "timestamp": now_s()}
        return {**message, "extra": extra}

    def _ask(self, messages: list[Message]) -> tuple[Message, Reply]:
        history = [{k: v for k, v in message.items() if k != "extra"} for message in messages]
        actions = {
            i: Action(extra["command"], extra["returncode"], extra["raw_output"])
            for i, message in enumerate(messages)
            if "command" in (extra := message.get("extra", ()))
        }
        tools = self._prompt.tools
        if self.config.replies == "live":
            reply = self._conversation.live(history, actions, tools, self.config.max_output_tokens)
            return reply.message, reply
        if (step := next(self._script, None)) is None:
            raise _ending("ScriptEnded", "the walkthrough ended without a submission")
        message = scripted_reply(*step, as_tool_call=bool(tools))
        return message, self._conversation.fixed(history, actions, tools, message)

    def _actions(self, message: Message, finish_reason: str | None) -> list[dict[str, Any]]:
        on_error: dict[str, Any] = {
            "format_error_template": self._prompt.format_error,
            "template_kwargs": {"finish_reason": finish_reason},
        }
        if not self._prompt.tools:
            return parse_regex_actions(message["content"], action_regex=TEXT_ACTION, **on_error)
        calls = [
            SimpleNamespace(id=call["id"], function=SimpleNamespace(**call["function"]))
            for call in message.get("tool_calls", ())
        ]
        return parse_toolcall_actions(calls, **on_error)

    def format_message(self, **message: Any) -> Message:
        return message

    def format_observation_messages(
        self, message: Message, outputs: list[dict[str, Any]], template_vars: Any = None
    ) -> list[Message]:
        observations = []
        for action, output in zip(message["extra"]["actions"], outputs, strict=True):
            address = {"role": "user"}
            if "tool_call_id" in action:
                address = {"role": "tool", "tool_call_id": action["tool_call_id"]}
            extra = {
                "command": str(action["command"]),
                "returncode": output["returncode"],
                "raw_output": output["output"],
                "exception_info": output["exception_info"],
                "timestamp": now_s(),
            }
            content = self._prompt.observation.render(output=output)
            observations.append({**address, "content": content, "extra": extra})
        return observations

    def get_template_vars(self, **_: Any) -> dict[str, Any]:
        return {}

    def serialize(self) -> dict[str, Any]:
        return {"info": {"tools": self._prompt.tools}}


def _ending(status: str, why: str) -> InterruptAgentFlow:
    return InterruptAgentFlow(
        {"role": "exit", "content": why, "extra": {"exit_status": status, "submission": ""}}
    )
