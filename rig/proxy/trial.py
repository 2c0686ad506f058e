"""Gives each conversation one of several policies by lot, and its sub-agents the same one."""

import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from itertools import takewhile

from rig.core.errors import WRONG_SHAPE, RigError
from rig.core.ids import digest
from rig.core.messages import Message, Options, rough_tokens
from rig.proxy.editor import CatchingUp, Editor
from rig.proxy.recorder import Prompt, ProxyCall
from rig.proxy.services import Memo
from rig.record.schema import TrialCall

# As Claude Code, Codex and OpenCode name a conversation, and the one that started it.
OWN = ("x-claude-code-session-id", "thread-id", "session-id", "session_id", "x-session-affinity")
PARENT = ("x-codex-parent-thread-id", "x-parent-session-id")
IN_METADATA = re.compile(r"session\D{0,8}?([0-9a-f-]{36})")
BRIEF_CHARS = range(200, 29, -1)  # of the end by which a text that was given to a tool is known


class Trial:
    def __init__(
        self, arms: list[str], shadows: Mapping[str, Editor], memo: Memo, seed: int
    ) -> None:
        """`shadows` have the arms' policies, and can neither call the model nor write a file."""
        self._arms, self._shadows, self._memo, self._seed = arms, shadows, memo, seed

    def family_of(self, headers: Mapping[str, str], prompt: Prompt | None) -> str:
        """A family is a conversation with its sub-agents. Without a name, its opening names it."""
        body, messages = (prompt.parsed.body, prompt.parsed.messages) if prompt else ({}, [])
        opening = takewhile(lambda message: message["role"] != "assistant", messages)
        asked = [message["content"] for message in opening if message["role"] == "user"]
        named = IN_METADATA.search(str(body.get("metadata")))
        own = digest(next(filter(None, map(headers.get, OWN)), named[1] if named else asked))
        if family := self._memo.get(f"family {own}"):
            return str(family)
        if parent := next(filter(None, map(headers.get, PARENT)), None):
            family = self._memo.get(f"family {digest(parent)}") or digest(parent)
        else:
            task = "".join(asked[-1:]).rstrip()
            briefs = (f"brief {digest(task[-length:])}" for length in BRIEF_CHARS)
            family = next(filter(None, map(self._memo.get, briefs)), own)
        self._memo.put(f"family {own}", family)
        return str(family)

    def arm_of(self, family: str) -> str:
        return self._arms[int(digest([self._seed, family]), 16) % len(self._arms)]

    def would_act(self, family: str, prompt: Prompt, model: str, options: Options) -> None:
        """Note when any policy would first change a request. Until then, the arms are alike."""
        for shadow in self._shadows.values():
            if self._memo.get(f"acted {family}"):
                return
            try:
                body = shadow.edit(prompt.parsed, prompt.prefixes, None, False, model, options)
            except CatchingUp:
                continue
            except (RigError, *WRONG_SHAPE):  # as when it wants the model or a file
                body = {}
            if body is not prompt.parsed.body:
                self._memo.put(f"acted {family}", True)

    def seen(
        self, family: str, received: Prompt | None, call: ProxyCall, expiry_s: float
    ) -> TrialCall:
        acts = bool(self._memo.get(f"acted {family}")) or call.edited or call.kind == "policy"
        line = TrialCall(family=family, acts=acts, flags=call.flags)
        if received and call.sent and call.kind == "agent":
            for shadow in () if acts or call.error else self._shadows.values():
                shadow.answered(received.prefixes, call.usage)
            history = received.prefixes.messages
            line.expiry_s = expiry_s if expiry_s < math.inf else None
            line.received = sum(map(rough_tokens, history))
            line.sent = sum(map(rough_tokens, call.sent.prefixes.messages))
            earlier = {made for message in history for made in _tool_calls(message)}
            for name, arguments in _tool_calls(call.reply or {}):
                line.repeats += (name, arguments) in earlier
                self._note_briefs(arguments, family)
        return line

    def _note_briefs(self, arguments: str, family: str) -> None:
        with suppress(*WRONG_SHAPE):
            for key, text in json.loads(arguments).items():
                end = text.strip()[-BRIEF_CHARS[0] :] if isinstance(text, str) else ""
                if key != "command" and len(end) in BRIEF_CHARS:
                    self._memo.put(f"brief {digest(end)}", family)


def _tool_calls(message: Message) -> list[tuple[str, str]]:
    functions = (call["function"] for call in message.get("tool_calls") or ())
    return [(function["name"], function["arguments"]) for function in functions]
