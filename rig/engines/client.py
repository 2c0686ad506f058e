"""A client for OpenAI-style servers, which streams in order to time the first token."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from html import escape
from itertools import chain
from typing import Any
from urllib.parse import quote, urlsplit

import requests
import urllib3
from requests.adapters import HTTPAdapter

from rig.core.clock import now_s
from rig.core.errors import BadInput, RigError
from rig.core.messages import Message
from rig.engines.base import Busy, ContextOverflow, EngineFault, Refused, Reply

TOO_LONG = re.compile(
    r"maximum (context|model|allowed) length"  # vLLM and SGLang
    r"|longer than the model's context|exceed_context_size_error|context_length_exceeded"
)
COME_BACK_LATER = (408, 429, 503, 529)


class Client:
    def __init__(self, url: str, timeout_s: float) -> None:
        self.url = url
        self._timeout_s = timeout_s
        self._session = requests.Session()
        for scheme in ("http://", "https://"):  # for as many agents as a study may have
            self._session.mount(scheme, HTTPAdapter(pool_maxsize=1024))
        # A proxy named in the environment cannot reach this machine's loopback.
        self._session.trust_env = urlsplit(url).hostname not in ("127.0.0.1", "localhost", "::1")
        # A connection for each request: a kept one can be closed by the server just as it is used
        # again, and that would look like a fault or need a hidden retry.
        self._session.headers["Connection"] = "close"
        self._key = os.environ.get("VLLM_API_KEY", "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise BadInput("VLLM_API_KEY holds a line break, or a character that is not ASCII.")
        if self._key:
            self._session.headers["Authorization"] = f"Bearer {self._key}"

    def close(self) -> None:
        self._session.close()

    def get(self, path: str) -> str:
        timeout_s = min(self._timeout_s, 30)
        with self._request("GET", path, None, timeout_s) as response:
            return _text(response, timeout_s)

    def post(self, path: str) -> str:
        with self._request("POST", path, None, self._timeout_s) as response:
            return _text(response, self._timeout_s)

    def json(self, method: str, path: str, body: dict[str, Any] | None = None) -> Any:
        with self._request(method, path, body, self._timeout_s) as response:
            return json.loads(_text(response, self._timeout_s))

    def generate(self, path: str, body: dict[str, Any]) -> Reply:
        """Send a chat or completion request, and put its stream together."""
        body = {**body, "stream": True, "stream_options": {"include_usage": True}}
        start_s = heard_s = now_s()
        first_token_s, usage, rest = None, None, b""
        choices: list[dict[str, Any]] = []
        with self._request("POST", path, body, self._timeout_s) as response:
            for chunk in chain(_chunks(response), [b"\n"]):
                arrived_s = now_s()
                *lines, rest = (rest + chunk).split(b"\n")
                for line in lines:
                    if not line.startswith(b"data:") or line[5:].strip() in (b"", b"[DONE]"):
                        continue
                    event = json.loads(line[5:])
                    if error := event.get("error"):
                        status = error.get("code") if isinstance(error, dict) else None
                        raise self._error(status, json.dumps(error))
                    if first_token_s is None and event.get("choices"):
                        first_token_s = arrived_s - start_s
                    choices += event.get("choices") or ()
                    usage = event.get("usage") or usage
                    if any(map(_says_something, event.get("choices") or ())):
                        heard_s = arrived_s
                if arrived_s - heard_s > self._timeout_s:  # nothing but keep-alives
                    raise TimeoutError
            reasons = [choice["finish_reason"] for choice in choices if choice.get("finish_reason")]
            if not usage or not reasons or reasons[-1] in ("abort", "error"):
                raise EngineFault(f"the engine at {self.url} broke off its reply.")
            details = usage.get("prompt_tokens_details") or {}
            return Reply(
                prompt_tokens=_count(usage, "prompt_tokens"),
                cached_tokens=None
                if details.get("cached_tokens") is None
                else _count(details, "cached_tokens"),
                output_tokens=_count(usage, "completion_tokens"),
                first_token_s=first_token_s,
                finish_reason=str(reasons[-1]),
                message=_message([c.get("delta") or {"content": c.get("text")} for c in choices]),
                token_ids=[
                    int(token) for choice in choices for token in choice.get("token_ids") or ()
                ],
            )

    @contextmanager
    def _request(
        self, method: str, path: str, body: dict[str, Any] | None, timeout_s: float
    ) -> Iterator[requests.Response]:
        try:
            with self._session.request(
                method, self.url + path, json=body, stream=True, timeout=timeout_s
            ) as response:
                if not response.ok:
                    text = f"{path}: {response.status_code} {_text(response, timeout_s)}"
                    raise self._error(
                        response.status_code, text, response.headers.get("Retry-After")
                    )
                yield response
        except (OSError, urllib3.exceptions.HTTPError) as error:
            cause: BaseException = error
            while cause.__context__:
                cause = cause.__context__
            silence = f"silent for {timeout_s:g} s" if isinstance(cause, TimeoutError) else cause
            text = self._without_key(f"the engine at {self.url} does not answer: {silence}.")
            raise EngineFault(text) from None
        except (ValueError, TypeError, AttributeError) as error:
            text = f"{self.url}{path} did not answer in the JSON of OpenAI's API: {error}"
            raise EngineFault(self._without_key(text)) from None

    def _error(self, status: object, text: str, retry_after: str | None = None) -> RigError:
        too_long, text = TOO_LONG.search(text), self._without_key(text)[:500]
        if status in COME_BACK_LATER:
            return Busy(f"the engine at {self.url} is busy: {text}", _seconds(retry_after))
        if too_long:
            return ContextOverflow(text)
        if isinstance(status, int) and status >= 500 and status != 501:
            return EngineFault(f"the engine at {self.url} failed: {text}")
        return Refused(f"the engine at {self.url} refused {text}")

    def _without_key(self, text: str) -> str:
        """A server may echo the key, and its words go into the record."""
        key = self._key
        forms = {
            key,
            json.dumps(key)[1:-1],
            key.replace("/", "\\/"),
            quote(key, safe=""),
            escape(key),
        }
        for form in forms if key else ():
            text = text.replace(form, "[key]")
        return text


def _chunks(response: requests.Response) -> Iterator[bytes]:
    """Bytes as soon as they arrive. The library's own iterators may wait for more."""
    return iter(lambda: response.raw.read1(1 << 16, decode_content=True), b"")


def _text(response: requests.Response, timeout_s: float) -> str:
    deadline, data = now_s() + timeout_s, bytearray()
    for chunk in _chunks(response):
        data += chunk
        if now_s() > deadline:
            raise TimeoutError
    return data.decode(errors="replace")


def _says_something(choice: dict[str, Any]) -> bool:
    said = [value for key, value in (choice.get("delta") or {}).items() if key != "role"]
    return any([*said, *map(choice.get, ("text", "token_ids", "finish_reason"))])


def _count(usage: dict[str, Any], name: str) -> int:
    value = usage.get(name)
    if not isinstance(value, int | float) or not 0 <= value < 2**53 or value % 1:
        raise ValueError(f"its usage gives {value!r:.40} as {name}.")
    return int(value)


def _seconds(retry_after: str | None) -> float:
    """The header holds seconds or a date."""
    with suppress(ValueError, TypeError):
        return max(0, float(retry_after or 0))
    with suppress(ValueError, TypeError):
        return max(0, parsedate_to_datetime(retry_after or "").timestamp() - now_s())
    return 0


def _message(deltas: list[dict[str, Any]]) -> Message:
    message: Message = {
        "role": "assistant",
        "content": "".join(delta.get("content") or "" for delta in deltas),
    }
    if reasoning := "".join(d.get("reasoning") or d.get("reasoning_content") or "" for d in deltas):
        message["reasoning"] = reasoning
    calls: dict[int, dict[str, Any]] = {}
    for part in (part for delta in deltas for part in delta.get("tool_calls") or ()):
        index = part.get("index", 0)
        call = calls.setdefault(
            index,
            {"id": f"call_{index}", "type": "function", "function": {"name": "", "arguments": ""}},
        )
        function = part.get("function") or {}
        call["id"] = part.get("id") or call["id"]
        call["function"]["name"] = function.get("name") or call["function"]["name"]
        call["function"]["arguments"] += function.get("arguments") or ""
    if calls:
        message["tool_calls"] = list(calls.values())
    return message
