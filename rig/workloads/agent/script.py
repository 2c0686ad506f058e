"""Scripted replies."""

import json

from rig.core.errors import BadInput
from rig.core.messages import Message
from rig.study.settings import AgentSettings
from rig.workloads.agent.environment import SUBMIT
from rig.workloads.tasks.task import Step, Task


def script_for(settings: AgentSettings, task: Task) -> list[Step]:
    """`gold` and `empty` check a set of tasks: the first must resolve all, the second none."""
    if settings.replies == "live":
        return []
    if settings.script == "walkthrough":
        if not task.walkthrough:
            raise BadInput(
                f"{task.instance_id} has no walkthrough. Write one, "
                "or set agent.script=gold or agent.replies=live."
            )
        return task.walkthrough
    if settings.script == "empty":
        return [Step(say="I change nothing.", run=f"echo {SUBMIT}")]
    if not task.patch:
        raise BadInput(f"{task.instance_id} has no gold patch.")
    patch = task.patch.removesuffix("\n")
    file = '"${TMPDIR:-/tmp}/gold.patch"'
    write = f"cat > {file} <<'END_OF_PATCH' && git apply {file}\n{patch}\nEND_OF_PATCH"
    return [
        Step(say="I apply the reference patch.", run=write),
        Step(say="I submit it.", run=f"echo {SUBMIT} && cat {file}"),
    ]


def scripted_reply(number: int, step: Step, as_tool_call: bool) -> Message:
    command = step.run.strip()
    if not as_tool_call:
        text = f"THOUGHT: {step.say}\n\n```mswea_bash_command\n{command}\n```"
        return {"role": "assistant", "content": text}
    function = {"name": "bash", "arguments": json.dumps({"command": command})}
    call = {"id": f"call{number:05d}", "type": "function", "function": function}
    return {"role": "assistant", "content": step.say, "tool_calls": [call]}
