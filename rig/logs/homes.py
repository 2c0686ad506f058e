"""Where the agents keep their logs."""

import os
from pathlib import Path

from rig.core.errors import BadInput
from rig.core.terminal import say

CLAUDE = ("projects/*/*.jsonl", "projects/*/*/subagents/**/agent-*.jsonl")
# Each has the variable that moves its folder, the usual folders, and the logs within them.
AGENTS = {
    "Claude Code": ("CLAUDE_CONFIG_DIR", (".claude", ".config/claude"), CLAUDE),
    "Codex": ("CODEX_HOME", (".codex",), ("sessions/**/*.jsonl", "archived_sessions/**/*.jsonl")),
    "Gemini CLI": ("GEMINI_CLI_HOME", ("",), (".gemini/tmp/*/chats",)),
    "OpenCode": ("XDG_DATA_HOME", (".local/share",), ("opencode",)),
    "Pi": ("PI_CODING_AGENT_DIR", (".pi/agent",), ("sessions/**/*.jsonl",)),
    "Qwen Code": (
        "QWEN_HOME",
        (".qwen",),
        ("projects/*/chats/*.jsonl", "projects/*/subagents/*/*.jsonl"),
    ),
    "Copilot CLI": ("COPILOT_HOME", (".copilot",), ("session-state/*/events.jsonl",)),
    "OpenHands": ("OPENHANDS_PERSISTENCE_DIR", (".openhands",), ("conversations/*", "sessions/*")),
}


def own_logs() -> list[str]:
    """Those of the agents that this user has. It says which they are."""
    found: list[Path] = []
    for agent, (variable, usual, patterns) in AGENTS.items():
        moved = [
            Path(each).expanduser() for each in os.environ.get(variable, "").split(",") if each
        ]
        for folder in moved or [Path.home() / each for each in usual]:
            logs = sorted(path for each in patterns for path in folder.glob(each) if path.exists())
            if logs:
                where = os.path.commonpath(logs)
                say(f"Reading the logs of {agent} in {where}.")
                found += logs
    if not found:
        raise BadInput(
            f"found no logs of {', '.join(AGENTS)} in their usual folders. Name a file or a folder."
        )
    return list(map(str, found))
