"""One client's request: it is edited, sent on, answered and recorded."""

import json
from contextlib import suppress
from functools import partial

import anyio
import httpx
from starlette.requests import Request
from starlette.types import Send

from rig.core.clock import now_s
from rig.core.errors import WRONG_SHAPE, RigError
from rig.core.messages import NO_OPTIONS, Options
from rig.core.terminal import say
from rig.proxy.answer import Answer
from rig.proxy.binding import BETA, Binding, asks_to_drop
from rig.proxy.editor import CatchingUp, Editor
from rig.proxy.recorder import Prompt, ProxyCall, Recorder
from rig.proxy.routes import Route, model_in, route_of
from rig.proxy.trial import Trial
from rig.proxy.upstream import HOP, NO_ANSWER, Upstream, error_response
from rig.record.schema import EDIT_REFUSED, POLICY_BEHIND, POLICY_FAILED
from rig.wire.anthropic import as_read
from rig.wire.base import Parsed
from rig.wire.parts import Json
from rig.wire.providers import rules_of

INVALID = (400, 422)  # the statuses of a request that is refused for what it says
UNREADABLE = "a request was not a conversation in a known form, and passed unread and unedited"
ON_SERVER = "the server held the history, so a request passed unread and unedited"
DROPPED = "the provider dropped thinking that no longer matched the history before it"
LEFT = "the client left"


class Relay:
    def __init__(
        self, request: Request, data: bytes, send: Send, upstream: Upstream, binding: Binding
    ) -> None:
        self._request, self._data, self._send = request, data, send
        self._upstream, self._binding = upstream, binding
        self._route = route_of(request.method, request.scope["path"])
        self._model = model_in(request.scope["path"]) or ""
        self._received: Prompt | None = None
        self._held: str | None = None
        self._flags: list[str] = []
        self._calls: list[ProxyCall] = []
        """The policy's own calls, an edited request that was refused, and the one that counts."""

    async def run(
        self, editors: dict[str, Editor | None], recorder: Recorder, trial: Trial | None
    ) -> None:
        """`editors` are by arm. There are several only in a trial."""
        if not (route := self._route):
            await self._pass_on(None)
            return
        (arm, editor), edited, family = next(iter(editors.items())), None, ""
        reads_first = bool(editor or trial)
        try:
            if reads_first:
                self._read(route)
            if trial:
                family = trial.family_of(self._request.headers, self._received)
                editor = editors[arm := trial.arm_of(family)]
            if trial and (received := self._received):
                about = family, received, self._model, recorder.options(received)
                await anyio.to_thread.run_sync(trial.would_act, *about)
            if editor and (received := self._received):
                edited = await self._edit(editor, received, recorder.options(received))
                await self._pass_on_edited(editor, received, edited)
            else:
                if editor:
                    say(f"Warning: {self._flags[-1]}.")
                await self._pass_on(None)
        finally:
            if not reads_first:  # what only the record needs waits until the client has its answer
                self._read(route)
            self._conclude(route, editor, None if EDIT_REFUSED in self._flags else edited)
            self._calls = [each for call in self._calls for each in (*call.asides, call)]
            options = recorder.options(self._received) if self._received else NO_OPTIONS
            expiry_s = rules_of(self._model, options).expiry_s
            for call in self._calls:
                call.trial = trial.seen(family, self._received, call, expiry_s) if trial else None
            recorder.record(arm, self._received, self._held, self._model, self._calls)

    def _read(self, route: Route) -> None:
        with suppress(*WRONG_SHAPE, RecursionError):
            body = json.loads(self._data)
            self._model = str(body.get("model") or self._model)
            self._held = route.wire.held_history(body)
            if route.readable and not self._held and (parsed := Parsed(route.wire, body)).pieces:
                self._received = Prompt.of(parsed, self._model)
                return
        self._flags.append(ON_SERVER if self._held else UNREADABLE)

    async def _edit(self, editor: Editor, received: Prompt, options: Options) -> Json | None:
        """The body under the policy, or None if the policy gave none."""

        def ask(body: Json, max_tokens: int) -> str:
            return anyio.from_thread.run(self._ask, body, max_tokens)

        bound = self._binding.left_to_proxy(received.parsed.wire, self._model)
        try:
            # A thread of its own: those in a pool could all be waiting for slow summaries.
            edit = partial(
                editor.edit, received.parsed, received.prefixes, ask, bound, self._model, options
            )
            return await anyio.to_thread.run_sync(edit, limiter=anyio.CapacityLimiter(1))
        except CatchingUp:
            self._warn(POLICY_BEHIND)
        except (RigError, *WRONG_SHAPE) as error:
            self._warn(POLICY_FAILED, error)
        return None

    async def _ask(self, body: Json, max_tokens: int) -> str:
        """A call of the policy's own, with the client's key."""
        assert self._route
        wire = self._route.wire
        body = self._binding.ask_to_drop(wire, self._model, wire.question(body, max_tokens))
        call = ProxyCall("policy", Prompt.of(Parsed(wire, body), self._model), error=LEFT)
        self._calls.append(call)
        try:
            async with self._upstream.call(self._request, *self._encoded(body, call)) as response:
                await response.aread()
            response.headers.pop("content-encoding", None)
            (answer := Answer(self._route, call, response)).add(response.content)
            call.error = None
            answer.read()
            if response.status_code in INVALID:
                self._binding.refused(self._model, body, response.text)
        except NO_ANSWER as error:
            call.error = type(error).__name__
        if call.error or not call.reply:
            raise ValueError(f"its own call of the model failed ({call.error or 'no reply'})")
        return str(call.reply["content"])

    async def _pass_on_edited(self, editor: Editor, received: Prompt, edited: Json | None) -> None:
        """If the server finds fault with a body that the proxy changed, it gets the agent's own."""
        parsed, binding, model = received.parsed, self._binding, self._model
        body = edited or parsed.body
        if editor.may_have_edited(received.prefixes):
            body = (
                binding.ask_to_drop(parsed.wire, model, edited)
                if edited
                else binding.unedited(parsed, model)
            )
        if body is parsed.body:
            await self._pass_on(None)
        elif (reason := await self._pass_on(body, hold_refusal=True)) is not None:
            binding.refused(model, body, reason)
            self._warn(EDIT_REFUSED, reason[:300])
            own = binding.unedited(parsed, model)
            await self._pass_on(None if own in (parsed.body, body) else own)
        elif not self._calls[-1].error:
            binding.accepted(model, body)

    async def _pass_on(self, body: Json | None, hold_refusal: bool = False) -> str | None:
        """Send a body, or else the client's bytes, and stream the answer back. With `hold_refusal`,
        the text of an answer that calls the request invalid is given, and the client gets none."""
        self._calls.append(call := ProxyCall(error=LEFT))
        answer, begun = None, False
        try:
            async with self._upstream.call(self._request, *self._encoded(body, call)) as response:
                answer = self._route and Answer(self._route, call, response)
                if hold_refusal and response.status_code in INVALID:
                    return (await response.aread()).decode(errors="replace")
                begun = True
                await self._stream_back(response, answer)
                call.error = None
                await self._send({"type": "http.response.body"})
        except NO_ANSWER as error:
            # Once the answer has begun, leaving it unfinished cuts the client's connection too.
            call.error = type(error).__name__
            if not begun:
                refusal = error_response(502, f"no answer from {self._upstream.url}: {call.error}.")
                await refusal(self._request.scope, self._request.receive, self._send)
        finally:
            if answer:
                answer.read()
        return None

    def _encoded(self, body: Json | None, call: ProxyCall) -> tuple[bytes, ProxyCall, str | None]:
        if body is None:
            return self._data, call, None
        return json.dumps(body).encode(), call, BETA if asks_to_drop(body) else None

    async def _stream_back(self, response: httpx.Response, answer: Answer | None) -> None:
        headers = [(key, value) for key, value in response.headers.raw if key.lower() not in HOP]
        headers += [(b"x-rig-policy", flag.encode()) for flag in self._flags]
        status = response.status_code
        await self._send({"type": "http.response.start", "status": status, "headers": headers})
        async for chunk in response.aiter_raw():
            if answer:
                answer.add(chunk)
            await self._send({"type": "http.response.body", "body": chunk, "more_body": True})

    def _warn(self, flag: str, cause: object = None) -> None:
        self._flags.append(flag)
        say(f"Warning: {flag}{f': {cause}' if cause else '.'}")

    def _conclude(self, route: Route, editor: Editor | None, edited: Json | None) -> None:
        if not self._calls or self._calls[-1].kind == "policy":  # the client left before
            self._calls.append(ProxyCall(error=LEFT, end_s=now_s()))
        call, received = self._calls[-1], self._received
        call.sent, call.flags = received, call.flags + self._flags
        if received and not call.error:
            body = edited or received.parsed.body
            call.edited = body is not received.parsed.body
            if call.dropped:
                call.flags.append(DROPPED)
                with suppress(*WRONG_SHAPE):
                    body = as_read(body, call.dropped)
            if body is not received.parsed.body:
                call.sent = Prompt.of(Parsed(route.wire, body), self._model)
            if editor:
                editor.answered(received.prefixes, call.usage, as_edited=edited is not None)
