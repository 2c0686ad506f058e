"""Request logs: on each line a request's body in any form, perhaps with its response, or token ids.

The line may also be a gateway's entry around them, as in LiteLLM's logs.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from rig.core.messages import MOST_OUTPUT, Aside, Request
from rig.logs.builder import time_of
from rig.logs.formats import Lines, any_object_has
from rig.logs.formats.messages import unpacked
from rig.logs.requests import log_of
from rig.logs.trace import Trace
from rig.wire import ANTHROPIC, RESPONSES, body_of, wire_of, wire_of_response
from rig.wire.anthropic import model_of, other_passes
from rig.wire.chat import openai_usage
from rig.wire.parts import count
from rig.wire.providers import billed_model

Line = dict[str, Any]
AROUND_BODY = ("proxy_server_request", "request", "request_body", "body")
AROUND_TOOLS = ("model_parameters", "optional_params", "kwargs")
AROUND_RESPONSE = ("response", "response_body")
OUTPUT_COUNTS = ("output_tokens", "completion_tokens", "output_length", "output_toks", "max_tokens")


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


def is_request_log(lines: list[Any]) -> bool:
    """A request ends with something to answer, where a conversation ends with the answer. One that
    ends in a tool's result is told from a request in that it names no model, and repeats no other.
    """
    if any_object_has("info")(lines):  # an agent's trajectory
        return False
    if any_object_has("prompt_token_ids")(lines) or any_object_has("call_type", "startTime")(lines):
        return True
    bodies = [body for line in lines if isinstance(line, dict) and (body := _body(line))]
    if 2 * len(bodies) <= len(lines) or not all(isinstance(line, dict) for line in lines):
        return False
    if any(_inner(line, AROUND_RESPONSE) for line in lines):
        return True
    asking = sum(
        "input" in body or body["messages"][-1].get("role") != "assistant" for body in bodies
    )
    if 2 * asking <= len(bodies):
        return False
    openings = set(filter(None, map(_opening, bodies)))
    names_model = any("model" in body and "instance_id" not in body for body in bodies)
    return names_model or len(openings) < len(bodies)


def _opening(body: Line) -> str | None:
    """Its task and its first reply, if it has one."""
    said = [message for message in body.get("messages", ()) if message.get("role") != "system"]
    first = next((i for i, message in enumerate(said) if message.get("role") == "assistant"), None)
    return None if first is None else str(said[: first + 1])


def _failed(line: Line, response: Line) -> bool:
    around = unpacked(line.get("response"))
    places = [line, around if isinstance(around, dict) else {}]
    statuses = [place.get(key) for place in places for key in ("status", "status_code")]
    refused = any(isinstance(status, int) and status >= 400 for status in statuses)
    return refused or "failure" in statuses or bool(response.get("error"))


class RequestLog:
    def __init__(self) -> None:
        self._requests: list[Request] = []
        self._gaps = Counter[str]()
        self._asides: list[Aside] = []
        self._stored: dict[str, Line] = {}
        """What a server keeps under the id of a response, for a later request to go on from."""

    def feed(self, line: Line) -> None:
        response, body = _inner(line, AROUND_RESPONSE), _body(line)
        if _failed(line, response):
            self._gaps["requests that failed, left out"] += 1
        elif str(line.get("cache_hit")).lower() == "true":
            self._gaps["requests that the gateway answered itself, left out"] += 1
        elif "prompt_token_ids" in line:
            self._add(line, line, _of_ids(line))
        elif not body or _is_embedding(line, body, response):
            self._gaps["entries without a conversation's text, left out"] += 1
        elif (earlier := _goes_on_from(body)) and earlier not in self._stored:
            self._gaps["requests that go on from a response that the log lacks, left out"] += 1
            if usage := wire_of_response(response).usage(response):
                self._asides.append(Aside(usage, body.get("model")))
        else:
            self._add(line, body, self._of_messages(line, body, response))

    def _of_messages(self, line: Line, body: Line, response: Line) -> Request:
        wire, answer = ANTHROPIC if "thread" in body else wire_of(body), wire_of_response(response)
        items = RESPONSES.items(body) if wire is RESPONSES else body["messages"]
        if earlier := _goes_on_from(body):
            held, items = self._stored[earlier], self._stored[earlier][wire.key] + items
            body = (held if wire is ANTHROPIC else {}) | body | {wire.key: items}
        if wire is RESPONSES and "output" in response and "id" in response:
            self._stored[response["id"]] = {wire.key: items + response["output"]}
        elif "thread" in body and "content" in response and "id" in response:
            reply = {"role": "assistant", "content": response["content"]}
            self._stored[response["id"]] = body | {wire.key: [*items, reply]}
        pieces = wire.pieces(body, self._gaps)
        messages = [piece.message for piece in pieces]
        if messages[-1]["content"] == "redacted-by-litellm":
            raise ValueError("LiteLLM has left out the text (turn_off_message_logging)")
        if any("... (litellm_truncated" in message["content"] for message in messages):
            raise ValueError("LiteLLM has cut its text. Raise MAX_STRING_LENGTH_PROMPT_IN_DB")
        usage = answer.usage(response) or openai_usage(line.get("usage") or line)
        self._asides += other_passes(
            response, time_of(line.get("startTime", line.get("timestamp")))
        )
        said, options = answer.reply(response, self._gaps), wire.options(body, pieces)
        found = Request(messages, wire.tools(body), reply=said, usage=usage, options=options)
        return replace(found, model=model_of(response))

    def _add(self, line: Line, body: Line, request: Request) -> None:
        salt = None if body.get("cache_salt") is None else str(body["cache_salt"])
        sent_s = time_of(line.get("startTime", line.get("timestamp")))
        model = billed_model(body.get("model") and str(body["model"]), request.model)
        end_s = time_of(line.get("endTime"))
        self._requests.append(replace(request, salt=salt, model=model, sent_s=sent_s, end_s=end_s))

    def traces(self) -> Iterator[Trace]:
        yield log_of(self._requests, self._gaps, self._asides)


def _goes_on_from(body: Line) -> str | None:
    return body.get("previous_response_id") or ANTHROPIC.held_history(body)


def _is_embedding(line: Line, body: Line, response: Line) -> bool:
    given = body.get("input")
    texts = isinstance(given, list) and not all(isinstance(item, dict) for item in given)
    named = "embed" in f"{line.get('call_type')} {line.get('url')} {body.get('model')}".lower()
    return (
        texts
        or "data" in response
        or (named and "messages" not in body)
        or "embed" in str(line.get("call_type"))
    )


def _of_ids(line: Line) -> Request:
    prompt, output = line["prompt_token_ids"], line.get("output_token_ids") or None
    if not prompt or not all(type(i) is int and 0 <= i < 2**31 for i in prompt + (output or [])):
        raise ValueError("token ids must be a list of whole numbers, and not empty")
    counts = (count(line.get("usage") or line, key) for key in OUTPUT_COUNTS)
    if not output and (written := next(filter(None, counts), 0)):
        if written > MOST_OUTPUT:
            raise ValueError(f"a reply of {written:,} tokens is past the limit, {MOST_OUTPUT:,}")
        output = [0] * written  # they take their time, and their room in the cache
    return Request(prompt_ids=prompt, output_ids=output)


FORMAT = Lines(is_request_log, RequestLog, general=True)
