"""A client for OpenAI-style servers, which streams in order to time the first token."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import requests

from rig.core.clock import now_s
from rig.core.messages import Message
from rig.engines.base import ContextOverflow, EngineFault, Refused, Reply

TOO_LONG = re.compile(
    r"maximum (context|model|allowed) length"  # vLLM and SGLang
    r"|longer than the model's context|exceed_context_size_error|context_length_exceeded"
)


class Client:
    def __init__(self, url: str, timeout_s: float) -> None:
        self.url = url
        self._timeout_s = timeout_s
        self._session = requests.Session()
        # A proxy named in the environment cannot reach this machine's loopback.
        self._session.trust_env = urlsplit(url).hostname not in ("127.0.0.1", "localhost", "::1")
        # A connection for each request: a kept one can be closed by the server just as it is used
        # again, and that would look like a fault or need a hidden retry.
        self._session.headers["Connection"] = "close"
        if key := os.environ.get("VLLM_API_KEY"):
            self._session.headers["Authorization"] = f"Bearer {key}"

    def close(self) -> None:
        self._session.close()

    def get(self, path: str) -> str:
        with self._request("GET", path, None, min(self._timeout_s, 30)) as response:
            return response.text

    def post(self, path: str) -> str:
        with self._request("POST", path, None, self._timeout_s) as response:
            return response.text

    def json(self, method: str, path: str, body: dict[str, Any] | None = None) -> Any:
        with self._request(method, path, body, self._timeout_s) as response:
            return response.json()

    def generate(self, path: str, body: dict[str, Any]) -> Reply:
        """Send a chat or completion request, and put its stream together."""
        body = {**body, "stream": True, "stream_options": {"include_usage": True}}
        start_s, first_token_s = now_s(), None
        choices: list[dict[str, Any]] = []
        usage = None
        with self._request("POST", path, body, self._timeout_s) as response:
            for line in response.iter_lines(chunk_size=1 << 16):
                if not line.startswith(b"data:") or line.endswith(b"[DONE]"):
                    continue
                arrived_s = now_s()
                event = json.loads(line[5:])
                if event.get("error"):
                    raise _refusal(self.url, json.dumps(event["error"]))
                if first_token_s is None and event.get("choices"):
                    first_token_s = arrived_s - start_s
                choices += event.get("choices") or ()
                usage = event.get("usage") or usage
        reasons = [choice["finish_reason"] for choice in choices if choice.get("finish_reason")]
        if not usage or not reasons or reasons[-1] in ("abort", "error"):
            raise EngineFault(f"the engine at {self.url} broke off its reply.")
        return Reply(
            prompt_tokens=usage["prompt_tokens"],
            cached_tokens=(usage.get("prompt_tokens_details") or {}).get("cached_tokens"),
            output_tokens=usage["completion_tokens"],
            first_token_s=first_token_s,
            finish_reason=reasons[-1],
            message=_message([c.get("delta") or {"content": c.get("text")} for c in choices]),
            token_ids=[token for choice in choices for token in choice.get("token_ids") or ()],
        )

    @contextmanager
    def _request(
        self, method: str, path: str, body: dict[str, Any] | None, timeout_s: float
    ) -> Iterator[requests.Response]:
        try:
            with self._session.request(
                method, self.url + path, json=body, stream=True, timeout=timeout_s
            ) as response:
                if response.status_code >= 500 and response.status_code != 501:
                    raise EngineFault(f"the engine at {self.url} failed: {response.text[:500]}")
                if not response.ok:
                    raise _refusal(self.url, f"{path}: {response.status_code} {response.text}")
                yield response
        except ValueError as error:
            raise EngineFault(f"{self.url}{path} did not answer in JSON: {error}") from None
        except requests.RequestException as error:
            cause: BaseException = error
            while cause.__context__:
                cause = cause.__context__
            silence = f"silent for {timeout_s:g} s" if isinstance(cause, TimeoutError) else cause
            raise EngineFault(f"the engine at {self.url} does not answer: {silence}.") from None


def _refusal(url: str, text: str) -> Exception:
    if TOO_LONG.search(text):
        return ContextOverflow(text[:500])
    return Refused(f"the engine at {url} refused {text[:500]}")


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
