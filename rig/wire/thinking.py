"""Newer Claude models sign their thinking together with all that came before it. Once something
earlier is edited, they refuse the request unless that thinking is left out."""

import re

from rig.core.messages import Message, Tools, same_start

CLAUDE = re.compile(r"claude-[a-z]+-(\d+)(?:[-.](\d\d?)(?!\d))?")
FIRST_BINDING_VERSION = (5, 1)
SIGNED_PARTS = ("role", "content", "reasoning", "tool_calls", "tool_call_id")


def binds_thinking(model: object) -> bool:
    """By its name, which may be a gateway's, such as `anthropic/claude-opus-5.5`."""
    version = CLAUDE.search(str(model).lower())
    return bool(version and (int(version[1]), int(version[2] or 0)) >= FIRST_BINDING_VERSION)


class BoundThinking:
    """Follows the prompts of one conversation, to tell which replies have lost their thinking."""

    def __init__(self) -> None:
        self._prompt: list[Message] = []
        self._tools: Tools = None
        self._lost: set[int] = set()
        self._known = True
        self._stripped: list[Message] = []
        self.texts: set[str] = set()

    def lost_in(self, prompt: list[Message], tools: Tools) -> set[int]:
        """The indexes of the replies that were written behind another text than they now are."""
        start = same_start(prompt, self._prompt)
        pairs = enumerate(zip(prompt[start:], self._prompt[start:], strict=False), start)
        same = next((i for i, (now, then) in pairs if not _alike(now, then)), len(self._prompt))
        if not self._known or (self._prompt and tools != self._tools):
            same = 0
        elif same == len(self._prompt):  # it has only grown
            same = len(prompt)
        edited = (i for i in range(same, len(prompt)) if prompt[i]["role"] == "assistant")
        return self._lost.difference(range(min(same, len(prompt)), len(self._prompt))).union(edited)

    def send(self, prompt: list[Message], tools: Tools) -> set[int]:
        """As `lost_in`, for the prompt that the next reply will be bound to."""
        self._lost = self.lost_in(prompt, tools)
        self._prompt, self._tools, self._known = prompt, tools, True
        return self._lost

    def stripped(self, prompt: list[Message], tools: Tools) -> list[Message]:
        """As `send`, but gives the prompt without the lost thinking, which `texts` gathers."""
        before, lost_before = self._prompt, self._lost
        lost = self.send(prompt, tools)
        kept = min([same_start(prompt, before), *(lost ^ lost_before)])
        fresh = {i - kept for i in lost.intersection(range(kept, len(prompt)))}
        self.texts.update(prompt[kept + i].get("reasoning") or "" for i in fresh)
        self._stripped = self._stripped[:kept] + without_reasoning(prompt[kept:], fresh)
        return self._stripped

    def lose_track(self) -> None:
        """The last reply was to some other prompt, so none of the thinking can be relied on."""
        self._known = False


def without_reasoning(prompt: list[Message], lost: set[int]) -> list[Message]:
    return [
        {key: value for key, value in message.items() if key != "reasoning"}
        if i in lost
        else message
        for i, message in enumerate(prompt)
    ]


def _alike(now: Message, then: Message) -> bool:
    """A cache's breakpoint may move, since it is not signed."""
    return now == then or all(now.get(key) == then.get(key) for key in SIGNED_PARTS)
