"""Sees one client's request through: it is edited, sent on, answered and recorded.

A flag is a sentence on something unusual, which goes into the record and the answer's headers. The
`Binding` deals with models whose thinking is bound to the history that a policy edits. A trial
gives each family, which is a conversation with its sub-agents, one of several policies: its arm.
"""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import anyio
import httpx
from starlette.requests import Request
from starlette.types import Send

from rig.core.clock import now_s
from rig.core.errors import WRONG_SHAPE, RigError
from rig.core.messages import NO_OPTIONS, prose_of
from rig.core.terminal import say
from rig.policies.history import room_for
from rig.proxy.answer import Answer
from rig.proxy.binding import BETA, Binding, asks_to_drop
from rig.proxy.editor import CatchingUp, Editor
from rig.proxy.families import session_of
from rig.proxy.identify import Servers
from rig.proxy.recorder import ParsedRequest, ProxyCall, Recorder
from rig.proxy.routes import Route, model_in, route_of
from rig.proxy.trial import Trial
from rig.proxy.upstream import HOP, NO_ANSWER, Upstream, error_response
from rig.proxy.window import Growth, Windows, rough_size
from rig.record.context_windows import LONG_WINDOW
from rig.record.schema import (
    DROPPED_PROTECTED_TEXT,
    EDIT_REFUSED,
    FELL_BACK,
    NEAR_WINDOW,
    NO_SUMMARY,
    PAST_WINDOW,
    POLICY_BEHIND,
    POLICY_FAILED,
)
from rig.wire.anthropic import as_read
from rig.wire.base import Parsed, Wire
from rig.wire.parts import Json
from rig.wire.providers import own_name, rules_of

LONG_CONTEXT_BETA = "context-1m"
# This is in rough tokens, and well below any window that an agent works in.
ASK_FOR_WINDOW_AT = 10_000
# These are the statuses of a request that is refused for what it says.
INVALID = (400, 413, 422)
BAD_GATEWAY = 502
REASON_CHARS = 300  # A warning quotes so much of a server's refusal.
UNREADABLE = "a request was not a conversation in a known form, and passed unread and unedited"
ON_SERVER = "the server held the history, so a request passed unread and unedited"
DROPPED = "the provider dropped thinking that no longer matched the history before it"
LEFT = "the client left"


@dataclass
class Parts:
    """What all requests to one proxy share."""

    upstream: Upstream
    editors: dict[str, Editor | None]
    """Each arm's editor, or None if it has no policy. There are several only in a trial."""
    recorder: Recorder
    windows: Windows
    trial: Trial | None
    binding: Binding = field(default_factory=Binding)
    servers: Servers = field(default_factory=Servers)


class Relay:
    def __init__(self, request: Request, data: bytes, send: Send, parts: Parts) -> None:
        self._request = request
        self._data = data
        self._send = send
        self._parts = parts
        self._upstream = parts.upstream
        self._binding = parts.binding
        self._route = route_of(request.method, request.scope["path"])
        self._model = model_in(request.scope["path"]) or ""
        self._received: ParsedRequest | None = None
        self._held: str | None = None
        """The id of a history that the client left on the server."""
        self._growth: Growth | None = None
        self._edited: Json | None = None
        """The policy's body, or None if the answer was to the agent's own."""
        self._flags: list[str] = []
        self._calls: list[ProxyCall] = []
        """The policy's own calls, a request that was refused, and the one that counts."""

    async def run(self) -> None:
        """Answer the request. If it is a call of a model, record it, even if the client leaves."""
        route = self._route
        if not route:
            await self._pass_on(None)
            return
        trial = self._parts.trial
        arm, editor = next(iter(self._parts.editors.items()))
        family = ""
        reads_first = bool(editor or trial)
        try:
            if reads_first:
                self._read(route)
            received = self._received
            if trial:
                family = trial.families.of(self._request.headers, received)
                arm = trial.arm_of(family)
                editor = self._parts.editors[arm]
            if trial and received:
                options = self._parts.recorder.options(received)
                await anyio.to_thread.run_sync(
                    trial.would_act, family, received, self._model, options
                )
            if editor and received:
                await self._answer_under_policy(editor, received)
            else:
                if editor:
                    # `_read` has flagged why the request cannot be edited.
                    say(f"Warning: {self._flags[-1]}.")
                await self._pass_on(None)
        finally:
            if not reads_first:
                # What only the record needs waits until the client has its answer.
                self._read(route)
            self._conclude(route, editor)
            self._record(arm, family)

    def _record(self, arm: str, family: str) -> None:
        """Write all the calls that this request led to, each after its asides."""
        recorder = self._parts.recorder
        received = self._received
        calls: list[ProxyCall] = []
        for call in self._calls:
            calls += [*call.asides, call]
        if trial := self._parts.trial:
            options = recorder.options(received) if received else NO_OPTIONS
            expiry_s = rules_of(self._model, options).expiry_s
            for call in calls:
                call.trial = trial.seen(family, received, call, expiry_s)
        session = session_of(self._request.headers, received)
        servers = self._parts.servers
        for call in calls:
            call.server = servers.of(self._model)
        recorder.record(arm, received, self._held, self._model, calls, session)
        if self._upstream.may_be_local and not calls[-1].error:
            servers.refresh(self._model, partial(self._upstream.get, self._request))

    def _read(self, route: Route) -> None:
        """Parse the client's body into `_received`, or add a flag that says why it cannot be."""
        with suppress(*WRONG_SHAPE, RecursionError):
            body = json.loads(self._data)
            self._model = str(body.get("model") or self._model)
            self._held = route.wire.held_history(body)
            if route.readable and not self._held:
                parsed = Parsed(route.wire, body)
                if parsed.pieces:
                    self._received = ParsedRequest.of(parsed, self._model)
                    return
        self._flags.append(ON_SERVER if self._held else UNREADABLE)

    async def _answer_under_policy(self, editor: Editor, received: ParsedRequest) -> None:
        """Answer the client with the request edited, or unedited if it is near the model's window.

        Unedited, the answer's counts tell the agent its true size, so that it compacts. If the
        server refuses that history, the refusal is held back and the edit is sent, since the agent
        could not know how long it had grown. But an agent that was told its true size in its last
        answer gets the server's refusal, because some agents compact only when they are refused.
        """
        windows = self._parts.windows
        await self._ask_for_window(received)
        is_long = LONG_CONTEXT_BETA in self._request.headers.get("anthropic-beta", "")
        least_window = LONG_WINDOW if is_long else 0
        self._growth = windows.growth(received, self._model, least_window)
        if self._growth.stopped:
            self._flags.append(NEAR_WINDOW)
            unedited = self._binding.unedited(received.parsed, self._model)
            body = None if unedited is received.parsed.body else unedited
            reason = await self._pass_on(body, hold_refusal=not self._growth.agent_knows)
            if reason is None:  # The client has had its answer, even if that was a refusal.
                return
            self._flags.remove(NEAR_WINDOW)
            self._warn(PAST_WINDOW, reason[:REASON_CHARS])
            self._growth = windows.refused(self._growth, received, self._model, reason)
        self._edited = await self._edit(editor, received)
        await self._pass_on_edited(editor, received, self._edited)

    async def _ask_for_window(self, received: ParsedRequest) -> None:
        """Ask the server for an unknown model's window, once a history is long enough to care.

        Editing must stop near the window, so that the agent compacts. A provider's own model is not
        asked about, since its window is known from its name.
        """
        windows = self._parts.windows
        model = self._model
        if model in windows.asked or windows.is_known(model) or own_name(model):
            return
        if rough_size(received) > ASK_FOR_WINDOW_AT:
            windows.asked.add(model)
            if window := await self._upstream.window_of(self._request, model):
                windows.stated(model, window)

    async def _edit(self, editor: Editor, received: ParsedRequest) -> Json | None:
        """Return the body under the policy, or None if the policy gave none.

        A policy's failure is flagged and not raised, since the agent must be answered all the same.
        The policy may call the model meanwhile, with the client's key.
        """

        def ask(body: Json, max_tokens: int, whole: bool) -> str:
            return anyio.from_thread.run(self._ask, body, max_tokens, whole)

        parsed = received.parsed
        bound = self._binding.left_to_proxy(parsed.wire, self._model)
        options = self._parts.recorder.options(received)
        work = partial(editor.edit, parsed, received.prefixes, ask, bound, self._model, options)
        try:
            # It gets its own thread, since those in a pool could all be waiting for slow summaries.
            edit = await anyio.to_thread.run_sync(work, limiter=anyio.CapacityLimiter(1))
        except CatchingUp:
            self._warn(POLICY_BEHIND)
            return None
        except (RigError, *WRONG_SHAPE) as error:
            self._warn(POLICY_FAILED, error)
            return None
        if edit.failure:
            flag = POLICY_FAILED if edit.body is parsed.body else FELL_BACK
            self._warn(flag, edit.failure)
        if edit.dropped_protected_text:
            self._warn(DROPPED_PROTECTED_TEXT)
        return edit.body

    async def _ask(self, body: Json, max_tokens: int, whole: bool) -> str:
        """Put a policy's question to the model, and return the text of the reply.

        With `whole`, the model gets more room than `max_tokens`, and a reply that it did not finish
        is returned as "". Raises ValueError if the call fails.
        """
        assert self._route
        wire = self._route.wire
        token_limit = room_for(max_tokens) if whole else max_tokens
        question = wire.question(body, token_limit)
        call = await self._call_for_policy(wire, question)
        if whole and call.error in [f"HTTP {status}" for status in INVALID]:
            # The model may not be able to write so much. The agent's own limit is known to work.
            call = await self._call_for_policy(wire, wire.with_limit_of(body, question))
        if whole and not call.error:
            text = prose_of(call.reply) if call.reply and call.finished else ""
            if not text:
                self._warn(NO_SUMMARY)
            return text
        if call.error or not call.reply:
            raise ValueError(f"its own call of the model failed ({call.error or 'no reply'})")
        return str(call.reply["content"])

    async def _call_for_policy(self, wire: Wire, question: Json) -> ProxyCall:
        """Make a policy's call with the client's key. The client sees nothing of it."""
        assert self._route
        body = self._binding.ask_to_drop(wire, self._model, question)
        sent = ParsedRequest.of(Parsed(wire, body), self._model)
        # This error stays only if the call is cancelled before it ends.
        call = ProxyCall("policy", sent, error=LEFT)
        self._calls.append(call)
        try:
            async with self._upstream.call(self._request, *self._encoded(body, call)) as response:
                await response.aread()
            # httpx has decoded the content already.
            response.headers.pop("content-encoding", None)
            answer = Answer(self._route, call, response)
            answer.add(response.content)
            call.error = None
            answer.read()
            if response.status_code in INVALID:
                self._binding.refused(self._model, body, response.text)
        except NO_ANSWER as error:
            call.error = type(error).__name__
        return call

    async def _pass_on_edited(
        self, editor: Editor, received: ParsedRequest, edited: Json | None
    ) -> None:
        """Send the policy's body. If the server calls that invalid, send the agent's own.

        Once the policy may have edited a conversation, either body may hold thinking that is no
        longer valid, so the `Binding` prepares it and learns from the server's answer. A body that
        is just the agent's own goes as it came, and its refusal reaches the client.
        """
        parsed = received.parsed
        if not editor.may_have_edited(received.prefixes):
            body = edited or parsed.body
        elif edited:
            body = self._binding.ask_to_drop(parsed.wire, self._model, edited)
        else:
            body = self._binding.unedited(parsed, self._model)
        if body is parsed.body:
            await self._pass_on(None)
            return

        reason = await self._pass_on(body, hold_refusal=True)
        if reason is None:  # The client has had its answer.
            if not self._calls[-1].error:
                self._binding.accepted(self._model, body)
            return

        self._binding.refused(self._model, body, reason)
        self._warn(EDIT_REFUSED, reason[:REASON_CHARS])
        self._edited = None
        unedited = self._binding.unedited(parsed, self._model)
        # The client's own bytes are sent if this is the same as them, or has just been refused.
        sends_client_bytes = unedited in (parsed.body, body)
        await self._pass_on(None if sends_client_bytes else unedited)

    async def _pass_on(self, body: Json | None, hold_refusal: bool = False) -> str | None:
        """Send a body, or else the client's bytes, and stream the answer back.

        The result is None once the client has had its answer, which may be an error: a 502 if the
        server gave none. With `hold_refusal`, an answer that calls the request invalid is kept from
        the client and its text is returned, so that the caller can send another body. Either way,
        the call is added to those that will be recorded.
        """
        # This error is cleared once the whole answer has been passed back.
        call = ProxyCall(error=LEFT)
        self._calls.append(call)
        answer = None
        begun = False
        try:
            async with self._upstream.call(self._request, *self._encoded(body, call)) as response:
                if self._route:
                    answer = Answer(self._route, call, response)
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
                refusal = error_response(
                    BAD_GATEWAY, f"no answer from {self._upstream.url}: {call.error}."
                )
                await refusal(self._request.scope, self._request.receive, self._send)
        finally:
            if answer:
                answer.read()
        return None

    def _encoded(self, body: Json | None, call: ProxyCall) -> tuple[bytes, ProxyCall, str | None]:
        """Return the arguments of `Upstream.call`: the bytes, the call and any beta to turn on."""
        if body is None:
            return self._data, call, None
        beta = BETA if asks_to_drop(body) else None
        return json.dumps(body).encode(), call, beta

    async def _stream_back(self, response: httpx.Response, answer: Answer | None) -> None:
        """Pass the response to the client as it arrives, and give `answer` each chunk too."""
        headers = [(key, value) for key, value in response.headers.raw if key.lower() not in HOP]
        headers += [(b"x-rig-policy", flag.encode()) for flag in self._flags]
        status = response.status_code
        await self._send({"type": "http.response.start", "status": status, "headers": headers})
        async for chunk in response.aiter_raw():
            if answer:
                answer.add(chunk)
            await self._send({"type": "http.response.body", "body": chunk, "more_body": True})

    def _warn(self, flag: str, cause: object = None) -> None:
        """Flag the request, and tell the user."""
        self._flags.append(flag)
        if cause:
            say(f"Warning: {flag}: {cause}")
        else:
            say(f"Warning: {flag}.")

    def _conclude(self, route: Route, editor: Editor | None) -> None:
        """Note on the last call what the model read, and tell the editor and windows its counts."""
        client_left_before_call = not self._calls or self._calls[-1].kind == "policy"
        if client_left_before_call:
            self._calls.append(ProxyCall(error=LEFT, end_s=now_s()))
        call = self._calls[-1]
        received = self._received
        call.sent = received
        call.flags = call.flags + self._flags
        if not received:
            return
        body = self._edited or received.parsed.body
        call.edited = body is not received.parsed.body and not client_left_before_call
        if call.error:
            return

        if call.dropped:
            call.flags.append(DROPPED)
            with suppress(*WRONG_SHAPE):
                body = as_read(body, call.dropped)
        sent = received
        if body is not received.parsed.body:
            sent = ParsedRequest.of(Parsed(route.wire, body), self._model)
        call.sent = sent
        if editor:
            editor.answered(received.prefixes, call.usage, as_edited=self._edited is not None)
        if self._growth:
            self._parts.windows.answered(self._growth, received, sent, self._model, call.usage)
