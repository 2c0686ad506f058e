"""Someone else's context proxy, judged as a policy. The rig is both its client and its upstream."""

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from socket import socket
from socketserver import BaseRequestHandler, TCPServer
from typing import Any

from rig.core.errors import BadInput
from rig.core.messages import Message
from rig.policies.edits import at_least
from rig.policies.history import History
from rig.wire.chat import clean_message

ONE_AT_A_TIME = threading.Lock()  # there is one port to listen on
TIMEOUT_S = 600
POLL_INTERVAL_S = 0.005  # Each turn waits up to this long for the server to stop.
RECEIVE_BYTES = 64 * 1024
# These are the keys of a message that are sent, each with its name in Chat Completions.
SENT_KEYS = {
    "role": "role",
    "content": "content",
    "reasoning": "reasoning_content",
    "tool_calls": "tool_calls",
    "tool_call_id": "tool_call_id",
}
HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nConnection: close\r\n\r\n"


class _Server(TCPServer):
    allow_reuse_address = True


def via(
    history: History, port: int = 8787, upstream: int = 8788, model: str = "gpt-4o"
) -> list[Message]:
    """Measure someone else's proxy that edits histories, by sending it each turn on `port`.

    You start that proxy, and have it forward to the port `upstream`, where the rig listens. The
    requests name the model `model`.
    """
    at_least(1, port=port, upstream=upstream)
    if not history:
        return history
    if "replies" not in history.state:
        raise ValueError("via needs recorded turns: use it in rig predict or rig replay")
    reply = history.state["replies"].pop(0) or {"role": "assistant", "content": ""}
    body: dict[str, Any] = {"model": model, "messages": list(map(_as_sent, history))}
    if tools := history.tools:
        body["tools"] = tools
    with ONE_AT_A_TIME, _upstream(upstream, _Answers(history, reply)) as passed_on:
        _post(port, body)
    if len(passed_on) != 1:
        raise BadInput(
            f"the proxy on port {port} sent {len(passed_on)} requests for one turn. Give it "
            f"http://127.0.0.1:{upstream} as its upstream, and turn off its cache of answers and "
            "its own model calls."
        )
    history.tools = passed_on[0].get("tools") or []
    return _messages(passed_on[0])


def _as_sent(message: Message) -> Message:
    """Return a message in the form of Chat Completions, without the rig's own keys."""
    return {SENT_KEYS[key]: value for key, value in message.items() if key in SENT_KEYS}


def _messages(body: dict[str, Any]) -> list[Message]:
    """Return a request's messages in the rig's own form, which is the one that a policy returns."""
    return [clean_message(raw, None) for raw in body["messages"]]


class _Answers:
    """Answers the proxy with the recorded reply, and the hits of a cache that loses nothing.

    A proxy may act on both.
    """

    def __init__(self, history: History, reply: Message) -> None:
        self._history = history
        self._reply = reply

    def __call__(self, body: dict[str, Any]) -> dict[str, Any]:
        """Return the Chat Completions response to a request that the proxy has passed on.

        The request and its reply are kept in the policy's state, as what the cache will hold at the
        next turn.
        """
        messages = _messages(body)
        cached_messages = self._history.state.get("before", [])
        self._history.state["before"] = [*messages, self._reply]
        usage = self._usage(messages, cached_messages)
        finish_reason = "tool_calls" if self._reply.get("tool_calls") else "stop"
        choice = {"index": 0, "message": _as_sent(self._reply), "finish_reason": finish_reason}
        return {
            "id": "recorded",
            "object": "chat.completion",
            "model": body.get("model"),
            "created": 0,
            "choices": [choice],
            "usage": usage,
        }

    def _usage(self, messages: list[Message], cached_messages: list[Message]) -> dict[str, Any]:
        """Return a call's token counts. It hits as far as it starts with `cached_messages`."""
        hit_messages = 0
        for message, cached in zip(messages, cached_messages, strict=False):
            if message != cached:
                break
            hit_messages += 1
        tokens = [self._history.tokens(message) for message in messages]
        reply_tokens = self._history.tokens(self._reply)
        return {
            "prompt_tokens": sum(tokens),
            "completion_tokens": reply_tokens,
            "total_tokens": sum(tokens) + reply_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(tokens[:hit_messages])},
        }


def _read_body(connection: socket) -> bytes:
    """Read one HTTP request from a connection, and return its body."""
    import h11

    parser = h11.Connection(h11.SERVER)
    body = b""
    while True:
        event = parser.next_event()
        if isinstance(event, h11.EndOfMessage | h11.ConnectionClosed):
            return body
        if event is h11.NEED_DATA:
            parser.receive_data(connection.recv(RECEIVE_BYTES))
        elif isinstance(event, h11.Data):
            body += event.data


@contextmanager
def _upstream(port: int, answer: _Answers) -> Iterator[list[dict[str, Any]]]:
    """Serve as the proxy's upstream, and yield the list that collects the requests' bodies."""
    bodies: list[dict[str, Any]] = []

    class Handler(BaseRequestHandler):
        def handle(self) -> None:
            """Collect one request's body, which is the proxy's edit of the turn, and answer it.

            A request without a body is neither collected nor answered.
            """
            body = _read_body(self.request)
            if body:  # a check of the server's health has none
                bodies.append(json.loads(body))
                self.request.sendall(HEAD + json.dumps(answer(bodies[-1])).encode())

    try:
        server = _Server(("127.0.0.1", port), Handler)
    except OSError as error:
        raise BadInput(f"via cannot listen on port {port}: {error.strerror}.") from None
    with server:
        threading.Thread(target=server.serve_forever, args=[POLL_INTERVAL_S], daemon=True).start()
        try:
            yield bodies
        finally:
            server.shutdown()


def _post(port: int, body: dict[str, Any]) -> None:
    """Send one turn to the proxy, and wait until it has answered. Raise BadInput if it fails.

    The answer is not needed: what counts is the request that the proxy has sent upstream.
    """
    import httpx

    url = f"http://127.0.0.1:{port}/v1/chat/completions"
    headers = {"Authorization": "Bearer none", "Content-Type": "application/json"}
    try:
        httpx.post(
            url, content=json.dumps(body), headers=headers, timeout=TIMEOUT_S, trust_env=False
        ).raise_for_status()
    except httpx.HTTPError as error:
        raise BadInput(f"the proxy on port {port} did not answer a turn: {error}") from None
