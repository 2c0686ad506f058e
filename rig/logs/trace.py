"""A recording, in one form whatever wrote it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from rig.core.messages import MAIN, Action, Message, Request, Tools, Usage


@dataclass
class Turn:
    """One model call."""

    history: int
    """How many of the trace's messages came before it."""
    reply: Message | None
    usage: Usage | None = None
    pause_s: float | None = field(default=None, repr=False)  # the repr is in stored fingerprints
    """From the end of the reply before it, where the log has times."""
    unique_id: str | None = field(default=None, repr=False, compare=False)
    """The provider's, by which a copy of this call in another log is known."""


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
    may_be_snapshot: bool = False
    """Whether its format does not tell a whole conversation from one that was saved midway."""
    binds_thinking: bool = False
    """Whether its model's thinking is lost once something before it is edited."""
    others: list["Trace"] = field(default_factory=list)
    """Its further conversations, such as sub-agents', which have a `name` and a `parent`."""
    name: str = MAIN
    parent: str | None = None
    order: list[str] = field(default_factory=list)
    """Where there are others: for each call, the name of the conversation that made it."""
    refers: list[tuple[int, list[str]]] = field(default_factory=list)
    """Sub-agents in other files: after how many turns each ran, and where its file may be."""
    quoted: dict[str, "Trace"] = field(default_factory=dict)
    """By the first of those places: what this log itself holds of the sub-agent."""

    @property
    def conversations(self) -> list["Trace"]:
        return [self, *self.others]

    def calls(self) -> Iterator[tuple["Trace", Turn]]:
        """The turns of all its conversations, in the order in which they were made."""
        left = {each.name: (each, iter(each.turns)) for each in self.conversations}
        for name in self.order or [MAIN] * len(self.turns):
            yield left[name][0], next(left[name][1])

    def attach(self, child: "Trace", after: int) -> None:
        """Take in a sub-agent's trace, as having run after so many of this one's turns."""
        self.gaps.update(child.gaps)
        if not child.turns:
            return
        order = self.order or [MAIN] * len(self.turns)
        first = len(self.others) + 1
        names = {c.name: f"subagent-{n}" for n, c in enumerate(child.conversations, first)}
        own = [i for i, name in enumerate(order) if name == MAIN]
        place = own[after] if after < len(own) else len(order)
        order[place:place] = [names[each.name] for each, _ in child.calls()]
        # This one's next pause spans the sub-agent's work, whose own pauses are now in between.
        if after < len(own) and (pause_s := self.turns[after].pause_s):
            within_s = sum(turn.pause_s or 0 for _, turn in child.calls())
            self.turns[after].pause_s = max(0, pause_s - within_s)
        for each in child.conversations:
            each.name, each.parent = names[each.name], names[each.parent] if each.parent else MAIN
        self.others, self.order = self.others + child.conversations, order
        child.others, child.order = [], []

    def drop_first(self, calls: int) -> None:
        """Its first replies stay in the history, but were no calls of its own."""
        del self.turns[:calls]
        for _ in range(calls) if self.order else ():
            self.order.remove(MAIN)

    def keep_first(self, calls: int) -> None:
        del self.requests[calls:], self.order[calls:]
        made = Counter(self.order) if self.order else Counter({MAIN: calls})
        self.others = [other for other in self.others if made[other.name]]
        for each in self.conversations:
            del each.turns[made[each.name] :]
            end = each.turns[-1].history if each.turns else 0
            del each.messages[end:]
            each.actions = {i: action for i, action in each.actions.items() if i < end}
