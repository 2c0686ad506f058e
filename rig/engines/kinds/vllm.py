"""vLLM, launched by the rig or attached to by URL."""

import time
from pathlib import Path
from typing import Any

from rig.core.errors import BadInput
from rig.core.messages import Message, Tools
from rig.engines.base import EngineFacts, EngineFault, Refused, Reply, Traffic
from rig.engines.client import Client
from rig.engines.served import ServedEngine
from rig.engines.vllm_process import VllmProcess
from rig.study.settings import Study
from rig.tokens.tokenizer import Tokenizer

# The settings of its cache that change what hits.
CACHE_RULES = ("cache_dtype", "prefix_cache_retention_interval", "prefix_match_unit")


class VllmEngine(ServedEngine):
    takes = ServedEngine.takes | {"engine.blocks"}

    def __init__(self, study: Study, tokenizer: Tokenizer, log: Path) -> None:
        super().__init__(study, tokenizer, log)
        self._server = None if study.engine.url else VllmProcess(study, log)

    @classmethod
    def check(cls, study: Study) -> None:
        """It needs no URL, since the rig can start it."""

    def start(self) -> EngineFacts:
        if self._server:
            self._client = Client(self._server.launch(), self._study.engine.timeout_s)
            self._server.wait_until(lambda: self._client.get("/health"))
        self._find_model()
        info = self._metrics("vllm:cache_config_info").get("vllm:cache_config_info")
        cache = dict(info[0].labels) if info else {}
        block_size = int(cache["block_size"]) if cache.get("block_size", "").isdigit() else None
        if (wanted := self._study.engine.blocks) and str(wanted) != cache.get("num_gpu_blocks"):
            raise BadInput(
                f"the study's engine.blocks is {wanted}, and the server has "
                f"{cache.get('num_gpu_blocks')}. Start it with --num-gpu-blocks-override {wanted}."
            )
        return EngineFacts(
            max_context=self._max_context,
            block_size=block_size,
            conditions={
                "engine": f"vLLM {self._client.json('GET', '/version')['version']}",
                "block_size": block_size,
                "max_context": self._max_context,
                **{name: cache.get(name) for name in CACHE_RULES},
            },
            details={"command": self._server.command if self._server else None, "cache": cache},
            pids=self._server.pids() if self._server else set(),
        )

    def stop(self) -> None:
        super().stop()
        if self._server:
            self._server.stop()

    def reset(self) -> bool:
        # It answers 200 either way, and declines while the last request's blocks are still held.
        for _ in range(20):
            try:
                if self._client.json("POST", "/reset_prefix_cache").get("success"):
                    return True
            except Refused:  # the route exists only with VLLM_SERVER_DEV_MODE=1
                return False
            time.sleep(0.25)
        raise Refused("vLLM will not reset its cache, because a request is using it.")

    def traffic(self) -> Traffic | None:
        prompt, output, running, waiting, usage, preemptions, born = self._totals(
            "vllm:prompt_tokens_total",
            "vllm:generation_tokens_total",
            "vllm:num_requests_running",
            "vllm:num_requests_waiting",
            "vllm:kv_cache_usage_perc",
            "vllm:num_preemptions_total",
            "vllm:prompt_tokens_created",
        )
        if prompt is None or output is None:
            return None
        return Traffic(prompt, output, bool(running or waiting), usage, preemptions, born)

    def prompt_text(self, messages: list[Message], tools: Tools) -> str | None:
        body = {
            "model": self._model,
            "messages": messages,
            "tools": tools,
            "chat_template_kwargs": self._study.chat_template_kwargs,
        }
        try:
            return self._tokenizer.decode(self._client.json("POST", "/tokenize", body)["tokens"])
        except Refused:
            return None

    def _generate(self, path: str, body: dict[str, Any], salt: str) -> Reply:
        try:
            return super()._generate(path, body, salt)
        except EngineFault as fault:
            if self._server and not isinstance(fault, Refused):
                raise EngineFault(f"{fault}{self._server.tail()}") from None
            raise


ENGINE = VllmEngine
