"""Someone else's context proxy, judged as a policy. The rig is both its client and its upstream."""

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from socketserver import BaseRequestHandler, TCPServer
from typing import Any

from rig.core.errors import BadInput
from rig.core.messages import Message
from rig.policies.edits import at_least
from rig.policies.history import History
from rig.wire.chat import clean_message

ONE_AT_A_TIME = threading.Lock()  # there is one port to listen on
TIMEOUT_S = 600
HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nConnection: close\r\n\r\n"


class _Server(TCPServer):
    allow_reuse_address = True


def via(
    history: History, port: int = 8787, upstream: int = 8788, model: str = "gpt-4o"
) -> list[Message]:
    """Send each turn through the proxy on `port`, whose upstream must be the port `upstream`."""
    at_least(1, port=port, upstream=upstream)
    if not history:
        return history
    if "replies" not in history.state:
        raise ValueError("via needs recorded turns: use it in rig predict or rig replay")
    reply = history.state["replies"].pop(0) or {"role": "assistant", "content": ""}
    body = {"model": model, "messages": list(map(_as_sent, history))}
    with ONE_AT_A_TIME, _upstream(upstream, _Answers(history, reply)) as passed_on:
        _post(port, body | ({"tools": history.tools} if history.tools else {}))
    if len(passed_on) != 1:
        raise BadInput(
            f"the proxy on port {port} sent {len(passed_on)} requests for one turn. Give it "
            f"http://127.0.0.1:{upstream} as its upstream, and turn off its cache of answers and "
            "its own model calls."
        )
    history.tools = passed_on[0].get("tools") or []
    return _messages(passed_on[0])


def _as_sent(message: Message) -> Message:
    keys = {"role": "role", "content": "content", "reasoning": "reasoning_content"}
    keys |= {"tool_calls": "tool_calls", "tool_call_id": "tool_call_id"}
    return {keys[key]: value for key, value in message.items() if key in keys}


def _messages(body: dict[str, Any]) -> list[Message]:

    return [clean_message(raw, None) for raw in body["messages"]]


class _Answers:
    """The recorded reply, with the hits of a cache that loses nothing. A proxy may act on both."""

    def __init__(self, history: History, reply: Message) -> None:
        self._history, self._reply = history, reply

    def __call__(self, body: dict[str, Any]) -> dict[str, Any]:
        history, messages = self._history, _messages(body)
        before, history.state["before"] = history.state.get("before", []), [*messages, self._reply]
        same = [now == then for now, then in zip(messages, before, strict=False)]
        tokens = list(map(history.tokens, messages))
        usage = {
            "prompt_tokens": sum(tokens),
            "completion_tokens": history.tokens(self._reply),
            "total_tokens": sum(tokens) + history.tokens(self._reply),
            "prompt_tokens_details": {"cached_tokens": sum(tokens[: [*same, False].index(False)])},
        }
        ending = "tool_calls" if self._reply.get("tool_calls") else "stop"
        choice = {"index": 0, "message": _as_sent(self._reply), "finish_reason": ending}
        about = {"id": "recorded", "object": "chat.completion", "model": body.get("model")}
        return about | {"created": 0, "choices": [choice], "usage": usage}


@contextmanager
def _upstream(port: int, answer: _Answers) -> Iterator[list[dict[str, Any]]]:
    import h11

    bodies: list[dict[str, Any]] = []

    class Handler(BaseRequestHandler):
        def handle(self) -> None:
            http, body = h11.Connection(h11.SERVER), b""
            while not isinstance(
                event := http.next_event(), h11.EndOfMessage | h11.ConnectionClosed
            ):
                if event is h11.NEED_DATA:
                    http.receive_data(self.request.recv(1 << 16))
                body += event.data if isinstance(event, h11.Data) else b""
            if body:  # a check of the server's health has none
                bodies.append(json.loads(body))
                self.request.sendall(HEAD + json.dumps(answer(bodies[-1])).encode())

    try:
        server = _Server(("127.0.0.1", port), Handler)
    except OSError as error:
        raise BadInput(f"via cannot listen on port {port}: {error.strerror}.") from None
    with server:
        threading.Thread(target=server.serve_forever, args=[0.005], daemon=True).start()
        try:
            yield bodies
        finally:
            server.shutdown()


def _post(port: int, body: dict[str, Any]) -> None:
    import httpx

    url = f"http://127.0.0.1:{port}/v1/chat/completions"
    headers = {"Authorization": "Bearer none", "Content-Type": "application/json"}
    try:
        httpx.post(
            url, content=json.dumps(body), headers=headers, timeout=TIMEOUT_S, trust_env=False
        ).raise_for_status()
    except httpx.HTTPError as error:
        raise BadInput(f"the proxy on port {port} did not answer a turn: {error}") from None
