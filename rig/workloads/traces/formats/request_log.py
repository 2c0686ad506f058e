"""Request logs: on each line a chat request's body, or token ids."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from rig.core.messages import Request
from rig.workloads.traces.builder import clean_message, seconds_between, time_of
from rig.workloads.traces.formats import Lines, any_object_has
from rig.workloads.traces.trace import Trace


def is_request(line: Any) -> bool:
    """A request ends with something to answer, where a conversation ends with the answer."""
    if not isinstance(line, dict):
        return False
    if "prompt_token_ids" in line:
        return True
    roles = [message.get("role") for message in line.get("messages") or ()]
    return bool(roles) and roles[-1] != "assistant"


def is_request_log(lines: list[Any]) -> bool:
    """Conversations may end in a tool's result too, but name no model and repeat no other's."""
    if any_object_has("info")(lines):  # an agent's trajectory
        return False
    if any_object_has("prompt_token_ids")(lines):
        return True
    if not all(map(is_request, lines)):
        return False

    def replies(line: Any) -> list[str]:
        return [str(message) for message in line["messages"] if message["role"] == "assistant"]

    first_replies = [said[0] for said in map(replies, lines) if said]
    return any("model" in line for line in lines) or len(set(first_replies)) < len(lines)


class RequestLog:
    def __init__(self) -> None:
        self._trace = Trace()
        self._sent_s: float | None = None

    def feed(self, line: dict[str, Any]) -> None:
        gaps, salt = self._trace.gaps, line.get("cache_salt")
        salt = None if salt is None else str(salt)
        if "prompt_token_ids" in line:
            prompt, output = line["prompt_token_ids"], line.get("output_token_ids") or None
            if not prompt or not all(
                type(i) is int and 0 <= i < 2**31 for i in prompt + (output or [])
            ):
                raise ValueError("token ids must be a list of whole numbers, and not empty")
            request = Request(prompt_ids=prompt, output_ids=output, salt=salt)
        else:
            messages = [clean_message(raw, gaps) for raw in line["messages"]]
            request = Request(messages, line.get("tools") or None, salt=salt)
        gaps[
            "requests without their reply, which therefore is not cached"
        ] += not request.output_ids
        before_s, self._sent_s = self._sent_s, time_of(line.get("timestamp"))
        pause_s = seconds_between(before_s, self._sent_s)
        self._trace.requests.append(replace(request, pause_s=pause_s))

    def traces(self) -> Iterator[Trace]:
        yield self._trace


FORMAT = Lines(is_request_log, RequestLog, general=True)
