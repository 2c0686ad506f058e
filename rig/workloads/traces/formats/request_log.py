"""Request logs: on each line a request's body in any form, perhaps with its response, or token ids.

The line may also be a gateway's entry around them, as in LiteLLM's logs.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from rig.core.messages import Message, Request
from rig.wire import RESPONSES, body_of, wire_of, wire_of_response
from rig.wire.chat import openai_usage
from rig.workloads.traces.builder import time_of
from rig.workloads.traces.formats import Lines, any_object_has
from rig.workloads.traces.formats.messages import unpacked
from rig.workloads.traces.requests import log_of
from rig.workloads.traces.trace import Trace

Line = dict[str, Any]
AROUND_BODY = ("proxy_server_request", "request", "request_body", "body")
AROUND_TOOLS = ("model_parameters", "optional_params", "kwargs")
AROUND_RESPONSE = ("response", "response_body")


def _inner(line: Line, keys: tuple[str, ...]) -> Line:
    values = (unpacked(line.get(key)) for key in keys)
    found = next((value for value in values if value and isinstance(value, dict)), {})
    return _inner(found, ("body",)) or found if found else {}


def _body(line: Line) -> Line | None:
    body = _inner(line, AROUND_BODY)
    body = body if body.keys() & {"messages", "input"} else line
    if isinstance(items := unpacked(body.get("messages")), list) and items:
        rest = {key: value for key, value in body.items() if key != "messages"}
        tools = body.get("tools") or _inner(line, AROUND_TOOLS).get("tools")
        return rest | body_of(items) | {"tools": tools}
    if "responses" in str(line.get("call_type")) and isinstance(items, str):
        return body | {"input": items}
    return body if body.get("input") and body.keys() & {"model", "instructions"} else None


def is_request(line: Any) -> bool:
    """A request ends with something to answer, where a conversation ends with the answer."""
    if not isinstance(line, dict) or not (body := _body(line)):
        return False
    return "input" in body or body["messages"][-1].get("role") != "assistant"


def is_request_log(lines: list[Any]) -> bool:
    """Conversations may end in a tool's result too, but name no model and repeat no other's."""
    if any_object_has("info")(lines) or any_object_has("instance_id")(lines):  # a trajectory
        return False
    if any_object_has("prompt_token_ids")(lines) or any_object_has("call_type", "startTime")(lines):
        return True
    bodies = [_body(line) if isinstance(line, dict) else None for line in lines]
    if not all(bodies):
        return False
    if any(_inner(line, AROUND_RESPONSE) for line in lines):
        return True
    if not all(map(is_request, lines)):
        return False
    said = [
        [m for m in body.get("messages", ()) if m["role"] == "assistant"] for body in bodies if body
    ]
    first_replies = {str(replies[0]) for replies in said if replies}
    return any("model" in body for body in bodies if body) or len(first_replies) < len(lines)


class RequestLog:
    def __init__(self) -> None:
        self._requests: list[Request] = []
        self._models: list[str] = []
        self._gaps = Counter[str]()
        self._stored: dict[str, list[Message]] = {}
        """What a server keeps under the id of a response, for a later request to go on from."""

    def feed(self, line: Line) -> None:
        response = _inner(line, AROUND_RESPONSE)
        if line.get("status") == "failure" or response.get("error"):
            self._gaps["requests that failed, left out"] += 1
        elif str(line.get("cache_hit")).lower() == "true":
            self._gaps["requests that the gateway answered itself, left out"] += 1
        elif "prompt_token_ids" in line:
            self._add(line, line, _of_ids(line))
        elif (body := _body(line)) and "embedding" not in str(line.get("call_type")):
            self._add(line, body, self._of_messages(line, body, response))
        elif "call_type" in line:
            self._gaps["entries without a conversation's text, left out"] += 1
        else:
            raise KeyError("messages")

    def _of_messages(self, line: Line, body: Line, response: Line) -> Request:
        wire, answer = wire_of(body), wire_of_response(response)
        if earlier := body.get("previous_response_id"):
            if earlier not in self._stored:
                raise ValueError("it goes on from a response that the log lacks")
            body = body | {"input": self._stored[earlier] + RESPONSES.items(body)}
        if wire is RESPONSES and "output" in response and "id" in response:
            self._stored[response["id"]] = RESPONSES.items(body) + response["output"]
        messages = [piece.message for piece in wire.pieces(body, self._gaps)]
        if messages[-1]["content"] == "redacted-by-litellm":
            raise ValueError("LiteLLM has left out the text (turn_off_message_logging)")
        usage = answer.usage(response) or openai_usage(line.get("usage") or line)
        return Request(
            messages, wire.tools(body), reply=answer.reply(response, self._gaps), usage=usage
        )

    def _add(self, line: Line, body: Line, request: Request) -> None:
        salt = None if body.get("cache_salt") is None else str(body["cache_salt"])
        sent_s = time_of(line.get("startTime", line.get("timestamp")))
        end_s = time_of(line.get("endTime"))
        self._requests.append(replace(request, salt=salt, sent_s=sent_s, end_s=end_s))
        self._models.append(str(body.get("model")))

    def traces(self) -> Iterator[Trace]:
        requests = self._requests
        if len(set(self._models)) > 1:  # each model has a cache of its own
            both = zip(requests, self._models, strict=True)
            requests = [replace(r, salt=f"{model} {r.salt or ''}") for r, model in both]
        yield log_of(requests, self._gaps)


def _of_ids(line: Line) -> Request:
    prompt, output = line["prompt_token_ids"], line.get("output_token_ids") or None
    if not prompt or not all(type(i) is int and 0 <= i < 2**31 for i in prompt + (output or [])):
        raise ValueError("token ids must be a list of whole numbers, and not empty")
    return Request(prompt_ids=prompt, output_ids=output)


FORMAT = Lines(is_request_log, RequestLog, general=True)
