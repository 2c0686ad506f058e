"""The proxy as an ASGI application: it passes every request on, and streams the answer back."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager

import anyio
import httpx
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from rig.core.clock import now_s
from rig.core.errors import WRONG_SHAPE, RigError
from rig.core.terminal import say
from rig.proxy.answer import Answer
from rig.proxy.editor import Editor
from rig.proxy.power import Power
from rig.proxy.recorder import Passage, Prompt, Recorder
from rig.wire import ANTHROPIC, CHAT, RESPONSES
from rig.wire.base import Parsed, Wire
from rig.wire.parts import Json

MOST_BYTES = 64_000_000
WIRES = {"/chat/completions": CHAT, "/responses": RESPONSES, "/messages": ANTHROPIC}
LOOPBACK = re.compile(r"(localhost|127(\.\d+){3}|\[?::1\]?)(:\d+)?", re.IGNORECASE)
# These describe one connection, and not the message.
HOP = {b"connection", b"keep-alive", b"proxy-authorization", b"proxy-authenticate", b"te"}
HOP |= {b"trailer", b"transfer-encoding", b"upgrade"}
NOT_SENT_ON = HOP | {b"host", b"content-length", b"accept-encoding", b"expect"}
UNREADABLE = "a request was not a conversation in plain JSON, and passed unread and unedited"
ON_SERVER = "the server held the history (previous_response_id), so it passed unread and unedited"
FAILED = "the policy failed, and the request passed unedited"
LEFT = "the client left"


class Proxy:
    def __init__(
        self, upstream: str, editor: Editor | None, recorder: Recorder, power: Power
    ) -> None:
        self.editor, self.recorder, self.power = editor, recorder, power
        self.upstream = httpx.URL(upstream)
        self.client = httpx.AsyncClient(
            timeout=httpx.Timeout(None, connect=30),
            # uvicorn, which vLLM runs on, closes an idle connection after five seconds.
            limits=httpx.Limits(
                max_connections=None, max_keepalive_connections=8, keepalive_expiry=2
            ),
            trust_env=not LOOPBACK.fullmatch(self.upstream.host),
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            refusal = _refusal(request)
            data = b"" if refusal else await _body(request)
        except ClientDisconnect:
            return
        if len(data) > MOST_BYTES:
            refusal = _error(413, f"a body may have {MOST_BYTES // 10**6} MB at most.")
        if refusal:
            return await refusal(scope, receive, send)
        async with anyio.create_task_group() as group:

            async def cancel_when_client_leaves() -> None:
                await receive()
                group.cancel_scope.cancel()

            group.start_soon(cancel_when_client_leaves)
            await _Relay(self, request, data, send).run()
            group.cancel_scope.cancel()


class _Relay:
    """One client's request."""

    def __init__(self, proxy: Proxy, request: Request, data: bytes, send: Send) -> None:
        self._proxy, self._request, self._data, self._send = proxy, request, data, send
        self._wire = WIRES.get(request.scope["path"].removeprefix("/v1"))
        self._wire = self._wire if request.method == "POST" else None
        self._passage = Passage()
        self._own_calls: list[Passage] = []
        self._received: Prompt | None = None
        self._edited: Json | None = None
        self._begun = False

    async def run(self) -> None:
        wire, editor, passage = self._wire, self._proxy.editor, self._passage
        if not wire:
            return await self._pass_on(self._data)
        try:
            passage.error = LEFT
            data = await self._edit(wire, editor) if editor else self._data
            with self._timed(passage):
                await self._pass_on(data)
        finally:
            # What only the record needs waits until the client has its answer.
            received = self._received if editor else self._read(wire)
            passage.sent = Prompt.of(Parsed(wire, self._edited)) if self._edited else received
            passage.end_s = passage.end_s or now_s()
            if editor and received and not passage.error:
                editor.answered(received.prefixes, passage.usage)
            self._proxy.recorder.record(received, [*self._own_calls, passage])

    def _read(self, wire: Wire) -> Prompt | None:
        try:
            body = json.loads(self._data)
            if body.get("previous_response_id") or body.get("conversation"):
                self._passage.flags.append(ON_SERVER)
                return None
            if (parsed := Parsed(wire, body)).pieces:
                return Prompt.of(parsed)
        except (*WRONG_SHAPE, RecursionError):
            pass
        self._passage.flags.append(UNREADABLE)
        return None

    async def _edit(self, wire: Wire, editor: Editor) -> bytes:
        if not (received := self._read(wire)):
            say(f"Warning: {self._passage.flags[-1]}.")
            return self._data
        self._received = received

        def ask(body: Json, max_tokens: int) -> str:
            return anyio.from_thread.run(self._ask, wire, body, max_tokens)

        try:
            body = await anyio.to_thread.run_sync(
                editor.edit, received.parsed, received.prefixes, ask
            )
            if body is received.parsed.body:
                return self._data
            data, self._edited = json.dumps(body).encode(), body
        except (RigError, *WRONG_SHAPE) as error:
            self._passage.flags.append(FAILED)
            say(f"Warning: {FAILED}: {error}")
            return self._data
        return data

    async def _ask(self, wire: Wire, body: Json, max_tokens: int) -> str:
        """A call of the policy's own, with the client's key."""
        body = wire.question(body, max_tokens)
        self._own_calls.append(passage := Passage("policy", Prompt.of(Parsed(wire, body))))
        with self._timed(passage):
            try:
                response = await self._proxy.client.send(self._upstream(json.dumps(body).encode()))
                response.headers.pop("content-encoding", None)
                (answer := Answer(wire, passage, response)).add(response.content)
                answer.read()
            except httpx.HTTPError as error:
                passage.error = type(error).__name__
        if passage.error or not passage.reply:
            raise RigError(f"its own call of the model failed ({passage.error or 'no reply'})")
        return str(passage.reply["content"])

    @contextmanager
    def _timed(self, passage: Passage) -> Iterator[None]:
        with self._proxy.power.busy():
            passage.start_s = now_s()
            try:
                yield
            finally:
                passage.end_s = passage.end_s or now_s()

    def _upstream(self, data: bytes) -> httpx.Request:
        scope, root = self._request.scope, self._proxy.upstream
        query = b"?" + scope["query_string"] if scope["query_string"] else b""
        url = root.copy_with(raw_path=root.raw_path.rstrip(b"/") + scope["raw_path"] + query)
        headers = [(key, value) for key, value in scope["headers"] if key not in NOT_SENT_ON]
        headers.append((b"accept-encoding", b"identity"))  # compression would hold a stream back
        timeout = {"timeout": self._proxy.client.timeout.as_dict()}
        return httpx.Request(
            scope["method"], url, headers=headers, content=data, extensions=timeout
        )

    async def _pass_on(self, data: bytes) -> None:
        passage, send, answer = self._passage, self._send, None
        try:
            response = await self._proxy.client.send(self._upstream(data), stream=True)
            try:
                answer = self._wire and Answer(self._wire, passage, response)
                headers = [(k, v) for k, v in response.headers.raw if k.lower() not in HOP]
                headers += [(b"x-rig-policy", flag.encode()) for flag in passage.flags]
                self._begun = True
                await send(
                    {
                        "type": "http.response.start",
                        "status": response.status_code,
                        "headers": headers,
                    }
                )
                async for chunk in response.aiter_raw():
                    if answer:
                        answer.add(chunk)
                    await send({"type": "http.response.body", "body": chunk, "more_body": True})
                passage.error = None
                await send({"type": "http.response.body"})
            finally:
                passage.end_s = now_s()
                with anyio.CancelScope(shield=True):
                    await response.aclose()
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            # Once the answer has begun, leaving it unfinished cuts the client's connection too.
            passage.error = type(error).__name__
            if not self._begun:
                refusal = _error(502, f"no answer from {self._proxy.upstream}: {passage.error}.")
                await refusal(self._request.scope, self._request.receive, send)
        finally:
            if answer:
                answer.read()


def _refusal(request: Request) -> JSONResponse | None:
    """A browser names the page that makes a request, and a page cannot forge the Host."""
    headers = request.headers
    from_page = "origin" in headers or headers.get("sec-fetch-site", "none") != "none"
    if from_page or not LOOPBACK.fullmatch(headers.get("host", "")):
        return _error(403, "it serves programs on this machine, at 127.0.0.1, and no web page.")
    if not request.scope["raw_path"].startswith(b"/"):
        return _error(400, "a request's target must be a path.")
    return None


async def _body(request: Request) -> bytes:
    """It stops reading once it is past the limit."""
    data = bytearray()
    async for chunk in request.stream():
        data += chunk
        if len(data) > MOST_BYTES:
            break
    return bytes(data)


def _error(status: int, text: str) -> JSONResponse:
    error = {"type": "proxy_error", "message": f"rig proxy: {text}"}
    return JSONResponse({"type": "error", "error": error}, status)
