"""Stand-ins for what a test cannot have: a server that fails on demand, and a GPU."""

import json
import threading
import time
from collections import Counter, defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import takewhile
from types import SimpleNamespace

import pynvml

from rig.measure.loop.probes import REFERENCE_TOKENS


class FakeVllm(ThreadingHTTPServer):
    """Speaks vLLM's protocol. `replies` are its chat messages; `before` sees each request
    but the reference requests, and may give a refusal, or a function that answers in its place.
    """

    request_queue_size = 128

    def __init__(self, model, port=0):
        super().__init__(("127.0.0.1", port), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.model, self.version = model, "fake"
        self.max_context = 100_000
        self.caching = self.reports_cached = self.honours_salt = True
        self.replies, self.finish_reason, self.config = [], "stop", {}
        self.requests = []
        self.before = lambda body: None
        self.cache = defaultdict(list)
        self.counters = Counter(prompt_tokens_total=0, generation_tokens_total=0)
        self.resets = self.references = self.reference_s = 0
        self.edit_usage = lambda usage: None
        self.probe_reply = {"tool_calls": [{"id": "p", "function": {"name": "bash"}}]}

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """An exception in `before` drops the connection, as a crash would."""

    def hit(self, prompt, output, salt):
        earlier = self.cache[salt if self.honours_salt else None]
        shared = (
            sum(1 for _ in takewhile(lambda p: p[0] == p[1], zip(prompt[:-1], old, strict=False)))
            for old in earlier
        )
        cached = max(shared, default=0) if self.caching else 0
        earlier.append(prompt + output[:-1])
        return cached


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, text, status=200, headers=()):
        self.send_response(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(text.encode())

    def do_GET(self):
        server = self.server
        if self.path == "/metrics":
            counters = "".join(f"vllm:{name} {n}\n" for name, n in server.counters.items())
            return self.answer(counters + 'vllm:cache_config_info{block_size="1"} 1\n')
        model = {"id": server.model, "max_model_len": server.max_context}
        return self.answer(
            json.dumps({"version": server.version, "data": [model], "vllm_config": server.config})
        )

    def do_POST(self):
        server = self.server
        if self.path == "/reset_prefix_cache?reset_external=true":
            server.resets += 1
            return self.answer('{"success": true}')
        if not self.path.endswith("completions"):
            return self.answer("no such route", 404)
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if (len(body.get("prompt", ())), body["max_tokens"]) == (REFERENCE_TOKENS, 3):
            server.references += 1
            time.sleep(server.reference_s)
        else:
            server.requests.append(body)
            if refusal := server.before(body):
                return refusal(self) if callable(refusal) else self.answer(*refusal)
        prompt = body.get("prompt") or json.dumps(body["messages"]).split()
        if len(prompt) >= server.max_context:
            return self.answer('{"error": {"message": "maximum context length is ..."}}', 400)
        choice = {
            "finish_reason": server.finish_reason,
            "token_ids": [5] * min(body["max_tokens"], 999),
        }
        if "messages" in body:
            choice["token_ids"] = [5] * 3
            from_agent = body["messages"][0]["role"] == "system"
            choice["delta"] = server.replies.pop(0) if from_agent else server.probe_reply
        output = choice["token_ids"]
        usage = {"prompt_tokens": len(prompt), "completion_tokens": len(output)}
        cached = server.hit(prompt, output, body.get("cache_salt"))
        if server.reports_cached:
            usage["prompt_tokens_details"] = {"cached_tokens": cached}
        server.counters.update(prompt_tokens_total=len(prompt), generation_tokens_total=len(output))
        server.edit_usage(usage)
        events = [{"choices": [choice]}, {"choices": [], "usage": usage}]
        stream = "".join(f"data: {json.dumps(event, ensure_ascii=False)}\n\n" for event in events)
        return self.answer(stream + "data: [DONE]\n\n")


class FakeCard:
    """A card that draws `watts`, which a test may change."""

    def __init__(self, uuid, watts, counter=True):
        self.uuid, self.counter, self.cuda, self.capability = uuid, counter, 13000, (8, 9)
        self.mig = 0
        self.pids, self.drawing, self.clock_reasons, self.free = [], [], 0, 2**40
        self._watts, self._joules, self._since = watts, 1e6, time.monotonic()

    def draw(self, watts):
        self._joules, self._since, self._watts = self.joules(), time.monotonic(), watts

    def joules(self):
        return self._joules + self._watts * (time.monotonic() - self._since)

    def millijoules(self):
        if not self.counter:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return round(self.joules() * 1000)


def install_cards(monkeypatch, *cards):
    for name, function in {
        "nvmlInit": lambda: None,
        "nvmlSystemGetDriverVersion": lambda: "0.0",
        "nvmlSystemGetCudaDriverVersion": lambda: cards[0].cuda,
        "nvmlDeviceGetCudaComputeCapability": lambda card: card.capability,
        "nvmlDeviceGetMigMode": lambda card: [card.mig] * 2,
        "nvmlDeviceGetCount": lambda: len(cards),
        "nvmlDeviceGetHandleByIndex": cards.__getitem__,
        "nvmlDeviceGetUUID": lambda card: card.uuid,
        "nvmlDeviceGetName": lambda card: "Fake card",
        "nvmlDeviceGetEnforcedPowerLimit": lambda card: 450_000,
        "nvmlDeviceGetPowerUsage": lambda card: card._watts * 1000,
        "nvmlDeviceGetTotalEnergyConsumption": FakeCard.millijoules,
        "nvmlDeviceGetCurrentClocksEventReasons": lambda card: card.clock_reasons,
        "nvmlDeviceGetMemoryInfo": lambda card: SimpleNamespace(free=card.free),
        "nvmlDeviceGetGraphicsRunningProcesses": lambda card: [
            SimpleNamespace(pid=pid) for pid in card.drawing
        ],
        "nvmlDeviceGetComputeRunningProcesses": lambda card: [
            SimpleNamespace(pid=pid) for pid in card.pids
        ],
    }.items():
        monkeypatch.setattr(pynvml, name, function)


def stall(keep_alive):
    """An answer that never gets further than its keep-alives."""

    def answer(handler):
        handler.answer("")
        for _ in range(1000):
            handler.wfile.write(keep_alive)
            time.sleep(0.05)

    return answer
