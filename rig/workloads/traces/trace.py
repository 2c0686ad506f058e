"""A recording, in one form whatever wrote it."""

from collections import Counter
from dataclasses import dataclass, field

from rig.core.messages import Action, Message, Request, Tools


@dataclass(frozen=True)
class Usage:
    """As the provider reported it. The prompt includes the cached tokens."""

    prompt_tokens: int
    cached_tokens: int | None
    output_tokens: int | None


@dataclass
class Turn:
    """One model call."""

    history: int
    """How many of the trace's messages came before it."""
    reply: Message | None
    usage: Usage | None = None
    pause_s: float | None = field(default=None, repr=False)  # the repr is in stored fingerprints
    """From the end of the reply before it, where the log has times."""


@dataclass
class Trace:
    """Either turns over one growing list of messages, or the requests of a log."""

    id: str = ""
    repo: str = ""
    messages: list[Message] = field(default_factory=list)
    actions: dict[int, Action] = field(default_factory=dict)
    turns: list[Turn] = field(default_factory=list)
    requests: list[Request] = field(default_factory=list)
    tools: Tools = None
    preload: str = ""
    copy: int = 0
    """Above 0 for a further agent that is drawn from the same recording."""
    gaps: Counter[str] = field(default_factory=Counter)
    """What was skipped, or is not in the log."""

    def keep_first(self, calls: int) -> None:
        del self.turns[calls:], self.requests[calls:]
        end = self.turns[-1].history if self.turns else 0
        del self.messages[end:]
        self.actions = {i: action for i, action in self.actions.items() if i < end}
