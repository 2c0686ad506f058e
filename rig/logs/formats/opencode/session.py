"""What OpenCode sends a model from a session's messages and their parts."""

import re
from collections import Counter

from rig.core.messages import Aside, Options, Usage
from rig.logs.builder import Continued, SubAgent, time_of
from rig.logs.trace import Trace
from rig.wire.parts import Json, assistant_message, count, tool_call

SENT_AS = {
    "compaction": "What did we do so far?",
    "subtask": "The following tool was executed by the user",
}
CLEARED = "[Old tool result content cleared]"
INTERRUPTED = "[Tool execution was interrupted]"
INLINED_FILES = ("text/plain", "application/x-directory")  # a text part holds their content
NEVER_SENT = ("step-start", "step-finish", "snapshot", "patch", "agent", "retry")
ABORTED = "MessageAbortedError"
INPUT_WITHOUT_CACHED_SINCE = (1, 0, 62)


def read_session(info: Json, messages: list[Json], sub_agents: dict[str, SubAgent]) -> list[Trace]:
    whole = Continued(sub_agents.values())
    stored = sorted(messages, key=lambda m: (m["info"].get("seq", _created(m)), m["info"]["id"]))
    messages = _not_undone(stored, info.get("revert") or {}, whole.gaps)
    parts = [part for message in messages for part in message["parts"]]
    tasks = (part["state"] for part in parts if part.get("tool") == "task")
    started = {(state.get("metadata") or {}).get("sessionId") for state in tasks} - {None}
    whole.gaps["sub-agents whose files are not there, not counted"] += len(
        started - sub_agents.keys()
    )
    player = _Player(info, whole)
    for place, message in enumerate(messages):
        if _has_failed(message):
            whole.gaps["calls that failed, left out"] += 1
        elif _is_summary(message):
            whole.gaps["calls that wrote a summary, left out"] += 1
            player.restart(_after_summary(messages[: place + 1]), _created(message))
        else:
            player.add(message)
    for message in stored:
        player.set_aside(message)
    return whole.traces(info["id"])


def _created(message: Json) -> float:
    return float(message["info"]["time"]["created"])


def _is_summary(message: Json) -> bool:
    """In OpenCode 2 it is the user's, whose `summary` is something else."""
    info = message["info"]
    return bool(info.get("summary" if info["role"] == "assistant" else "compacts"))


def _has_failed(message: Json) -> bool:
    """A reply that the user interrupted stays in the history, if it had said anything."""
    if not (error := message["info"].get("error")):
        return False
    said = any(part["type"] in ("text", "tool") for part in message["parts"])
    return not (error.get("name") == ABORTED and said and not _is_summary(message))


def _not_undone(messages: list[Json], revert: Json, gaps: Counter[str]) -> list[Json]:
    """What /undo took back is stored until the next prompt."""
    ids = [message["info"]["id"] for message in messages]
    end = ids.index(revert["messageID"]) if revert.get("messageID") in ids else len(ids)
    gaps["messages that were rewound, left out"] += len(ids) - end
    return messages[:end]


def _after_summary(messages: list[Json]) -> list[Json]:
    """The question, the summary that ends `messages`, and the recent messages that are kept."""
    places = {message["info"]["id"]: place for place, message in enumerate(messages)}
    asked = places.get(messages[-1]["info"].get("parentID"), -1)
    for part in messages[asked]["parts"]:
        if part["type"] == "compaction":
            tail = messages[places.get(part.get("tail_start_id"), asked) : asked]
            return [messages[asked], messages[-1], *(m for m in tail if not _has_failed(m))]
    return messages[-1:]


class _Player:
    def __init__(self, session: Json, whole: Continued) -> None:
        self._whole, self._project = whole, session.get("directory")
        self._model: str | None = None
        self._session_created = (session.get("time") or {}).get("created") or 0
        version = tuple(map(int, re.findall(r"\d+", session.get("version") or "")[:3]))
        self._is_early_release = (0, 0, 0) < version < INPUT_WITHOUT_CACHED_SINCE
        self.restart([], 0)

    def restart(self, history: list[Json], now: float) -> None:
        """Times are OpenCode's, in milliseconds."""
        self._log, self._history, self._since = self._whole.begin(), list(history), now
        self._clearings: list[float] = []
        """When OpenCode went on to clear an output that is in this history."""
        self._log.trace.project = self._project
        for message in history:
            self._play(message)

    def add(self, message: Json) -> None:
        now = _created(message)
        if cleared := sum(when <= now for when in self._clearings):
            self._whole.gaps["tool outputs that the agent cleared, as a summary would"] += cleared
            self.restart(self._history, now)
        self._history.append(message)
        self._play(message)

    def set_aside(self, message: Json) -> None:
        """Its calls that no history holds. This comes after all messages were added."""
        info = message["info"]
        self._model = info.get("modelID") or self._model
        for number, usage in enumerate(self._usages(message)):
            if usage and not self._is_copy(message) and self._whole.is_new((info["id"], number)):
                self._whole.asides.append(Aside(usage, self._model, time_of(_created(message))))

    def _is_copy(self, message: Json) -> bool:
        """A fork begins with its parent's messages."""
        return _created(message) < self._session_created

    def _play(self, message: Json) -> None:
        role, self._log.now_s = message["info"]["role"], time_of(_created(message))
        if role == "user":
            text = self._text(message["parts"])
            if text or not self._log.trace.messages:  # a task may be only an image
                self._log.say("user", text)
        elif role == "assistant":
            steps = zip(_steps(message["parts"]), self._usages(message), strict=True)
            for number, (parts, usage) in enumerate(steps):
                self._step(message, number, parts, usage)
        elif role == "system":
            self._log.say(role, self._text(message["parts"]))
        else:
            raise ValueError(f"the role {role!r} is unknown")

    def _step(self, message: Json, number: int, parts: list[Json], usage: Usage | None) -> None:
        log, info = self._log, message["info"]
        log.answered_by(info.get("modelID"))
        log.options = Options(None if info.get("variant") == "default" else info.get("variant"))
        tools = [part for part in parts if part["type"] == "tool"]
        reply = assistant_message(
            self._text([part for part in parts if part["type"] not in ("tool", "reasoning")]),
            "\n".join(part["text"] for part in parts if part["type"] == "reasoning"),
            (tool_call(part["callID"], part["tool"], part["state"].get("input")) for part in tools),
        )
        if reply == assistant_message():
            log.gaps["replies that are empty or unfinished, left out"] += 1
            return
        # A message is completed only when its tools are, so a reply ends as its last tool starts.
        starts = [start for part in tools if (start := _times(part).get("start"))]
        log.now_s = time_of(max(starts, default=None) if tools else info["time"].get("completed"))
        run_by_user = tools and not usage and parts[0]["type"] != "step-start"
        if run_by_user or self._is_copy(message) or _is_summary(message):
            log.reply(reply, is_call=False)
        else:
            self._whole.reply((info["id"], number), reply, usage)
        log.now_s = time_of(max((_times(part).get("end", 0) for part in tools), default=0) or None)
        for part in tools:
            log.result(part["callID"], *self._result(part))

    def _result(self, part: Json) -> tuple[str, int]:
        state = part["state"]
        metadata = state.get("metadata") or {}
        if state["status"] != "completed":
            printed = metadata.get("output") if metadata.get("interrupted") else None
            return state.get("error", INTERRUPTED) if printed is None else printed, 1
        status = metadata.get("exit", 0)
        status = 1 if status is None else int(status)  # null for a command that was killed
        if cleared := _times(part).get("compacted"):
            if cleared <= self._since:
                return CLEARED, status
            self._clearings.append(cleared)
        self._log.gaps["parts of type 'file', left out"] += len(state.get("attachments") or ())
        return state["output"], status

    def _text(self, parts: list[Json]) -> str:
        texts = []
        for part in parts:
            if (kind := part["type"]) == "text":
                texts.append("" if part.get("ignored") else part["text"])
            elif kind in SENT_AS:
                texts.append(SENT_AS[kind])
            elif kind not in NEVER_SENT and part.get("mime") not in INLINED_FILES:
                self._log.gaps[f"parts of type '{kind}', left out"] += 1
        return "\n".join(filter(None, texts))

    def _usages(self, message: Json) -> list[Usage | None]:
        """One for each step."""
        info, steps = message["info"], _steps(message["parts"])
        own = info if len(steps) == 1 else {}
        ends = (next((p for p in parts if p["type"] == "step-finish"), own) for parts in steps)
        return [self._usage(end.get("tokens") or {}, is_v2="seq" in info) for end in ends]

    def _usage(self, tokens: Json, is_v2: bool) -> Usage | None:
        read, written = (count(tokens.get("cache") or {}, way) for way in ("read", "write"))
        given, output, reasoning = (count(tokens, k) or 0 for k in ("input", "output", "reasoning"))
        prompt = given + (read or 0) + (written or 0)
        # Early releases stored the provider's own count. That includes the cached tokens, except
        # from Anthropic, whose calls show by what they write to the cache or how little is left.
        is_early = self._is_early_release and "total" not in tokens and not is_v2
        if is_early and not written and given >= (read or 0):
            prompt = given
        if is_v2 or count(tokens, "total") == prompt + output + reasoning:
            output += reasoning  # or else `output` includes it
        return Usage(prompt, read, output, written) if prompt else None


def _steps(parts: list[Json]) -> list[list[Json]]:
    """A step is one call. Older releases put several in a message."""
    steps: list[list[Json]] = [[]]
    for part in parts:
        if part["type"] == "step-start":
            steps.append([])
        steps[-1].append(part)
    return steps if any(p["type"] not in NEVER_SENT for p in steps[0]) else steps[1:] or [[]]


def _times(part: Json) -> Json:
    return part["state"].get("time") or {}
