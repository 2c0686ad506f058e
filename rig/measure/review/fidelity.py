"""Whether a shortened history still gives a true picture of the work. It needs fixed turns."""

import re
from collections.abc import Iterator, Mapping, Sequence

from rig.core.messages import Action, Exchange, Message
from rig.policies.edits import prose_and_command

# A whole line such as "port: 8080" or "retry limit = 500", perhaps in a list or a comment.
SETTING = r"(?m)^[\s#*-]*([A-Za-z][\w .-]{{2,60}}?)[ \t]*[:=][ \t]*[\"']?({value})[\"']?[,;.]?\s*$"
VALUE = r"[\w./:-]*\d[\w./:-]*?"
MAY_WRITE = re.compile(r"(?<!2)>|-[Er]*i|tee |open\(|\+\+\+ |\*\*\* |[Pp]ath|create |\b(rm|mv|cp) ")


class Fidelity:
    """Those of one history, which the arms of a recording share."""

    def __init__(
        self,
        history: list[Message],
        actions: Mapping[int, Action],
        uses: Sequence[tuple[str, int, int]],
    ) -> None:
        """`uses` are the facts that the agent typed, each with its message and its turn."""
        self._history = history
        self._corrections = [
            (stale, fact, source, turn)
            for fact, source, turn in uses
            if (stale := _stale_value(history, actions, fact, source))
        ]
        self._reasons = list(_reasons(history, actions))

    def under(self, calls: Sequence[Exchange]) -> dict[str, int]:
        turns = [call for call in calls if call.history]

        def holds(call: Exchange, value: str) -> bool:
            whole = re.compile(rf"(?<!\w){re.escape(value)}(?!\w)")
            return any(value in text and whole.search(text) for text in _texts(call))

        outlived = [
            any(
                source < (call.history or 0)
                and not self._untouched(call, source)
                and holds(call, stale)
                and not holds(call, fact)
                for call in turns[: turn + 1]
            )
            for stale, fact, source, turn in self._corrections
        ]
        asked = {call.history: call for call in turns}
        visible = [
            (self._untouched(asked[reply], said) and reason in self._history[said]["content"])
            or any(reason in text for text in _texts(asked[reply]))
            for reason, said, reply in self._reasons
            if reply in asked
        ]
        found = {"corrections": len(outlived), "kept_corrections": outlived.count(False)}
        return found | {"reasons": len(visible), "kept_reasons": sum(visible)}

    def _untouched(self, call: Exchange, index: int) -> bool:
        return (call.prompt or [])[index : index + 1] == [self._history[index]]


def _texts(call: Exchange) -> Iterator[str]:
    for message in call.prompt or ():
        yield from (message["content"], message.get("reasoning") or "")
        yield from (each["function"]["arguments"] for each in message.get("tool_calls") or ())


def _stale_value(
    history: list[Message], actions: Mapping[int, Action], fact: str, source: int
) -> str | None:
    """The value that the same setting had when it was last seen."""
    text = history[source]["content"]
    if not re.search(r"\d", fact) or (at := text.find(fact)) < 0:
        return None
    line = text[text.rfind("\n", 0, at) + 1 :].partition("\n")[0]
    if not line.rstrip().rstrip("\"',;.").endswith(fact):  # spares most facts a pattern
        return None
    if not (setting := re.match(SETTING.format(value=re.escape(fact)), line)):
        return None
    for i in sorted((i for i in actions if i < source), reverse=True):
        if setting[1] in (earlier := history[i]["content"]):
            found = re.findall(SETTING.format(value=VALUE), earlier)
            if values := {value for name, value in found if name == setting[1]}:
                stale = values.pop()
                return None if values or stale in text or len(stale) < 3 else str(stale)
    return None


def _reasons(
    history: list[Message], actions: Mapping[int, Action]
) -> Iterator[tuple[str, int, int]]:
    """What the agent said as it edited a file, where, and the reply that edited the file next."""
    last: dict[str, tuple[str, int]] = {}
    reply = 0
    for i, message in enumerate(history):
        reply = i if message["role"] == "assistant" else reply
        if i not in actions or not reply or not MAY_WRITE.search(actions[i].command):
            continue
        said = prose_and_command(history[reply])[0].strip() or history[reply].get("reasoning", "")
        files = actions[i].files_written - {"/dev/null"}
        earlier = {last[file] for file in files if file in last}
        yield from (
            (reason, when, reply) for reason, when in sorted(earlier) if reason and when < reply
        )
        last |= dict.fromkeys(files, (said, reply))
