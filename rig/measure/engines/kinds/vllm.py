"""Runs a study on vLLM, which the rig either launches or attaches to by URL."""

import re
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from rig.cache.layout import Layout
from rig.cache.shape import Shape
from rig.core.errors import BadInput
from rig.core.messages import Message, Tools
from rig.measure.cards.layouts import GIB, layout_for
from rig.measure.engines.base import Busy, EngineFacts, EngineFault, Refused, Reply, Traffic
from rig.measure.engines.client import Client
from rig.measure.engines.served import ServedEngine
from rig.measure.engines.vllm_process import VllmProcess
from rig.settings.study import Study
from rig.tokens.tokenizer import Tokenizer
from rig.wire import CHAT
from rig.wire.base import Wire

RESET_TRIES = 20
RESET_PAUSE_S = 0.25
# These settings of its cache change what hits.
CACHE_RULES = (
    "cache_dtype",
    "prefix_cache_retention_interval",
    "prefix_match_unit",
    "kv_offloading_size",
)


class VllmEngine(ServedEngine):
    takes = ServedEngine.takes | {"engine.blocks"}

    def __init__(self, study: Study, tokenizer: Tokenizer, log: Path) -> None:
        super().__init__(study, tokenizer, log)
        self._server = None if study.engine.url else VllmProcess(study, log)
        if self._server:
            self.restarts_to_switch = True
            self.how_uncached = "vLLM was started anew, with --no-enable-prefix-caching"

    @classmethod
    def check(cls, study: Study) -> None:
        """Accept a study without a URL, since the rig can start vLLM."""

    def start(self) -> EngineFacts:
        """Launch vLLM unless the study attaches to one, and return its actual settings.

        It raises BadInput if the server's model, context or number of blocks is not the study's, or
        if it has several data-parallel ranks.
        """
        if self._server:
            url = self._server.launch(self.uncached)
            self._client = Client(url, self._study.engine.timeout_s)
            self._server.wait_until(lambda: self._client.get("/health"))
        self._find_model()
        cache = self._cache_settings()
        steps = self._step_settings()
        version = self._client.json("GET", "/version")["version"]
        self._check_blocks(cache.get("num_gpu_blocks"))
        block_size = _whole_number(cache.get("block_size"))

        conditions: dict[str, Any] = {"engine": f"vLLM {version}", "max_context": self._max_context}
        # Without caching, vLLM may choose other settings for its cache, and no hit depends on them.
        launched_without_caching = self.uncached and self._server is not None
        if not launched_without_caching:
            conditions["block_size"] = block_size
            conditions |= {name: cache.get(name) for name in CACHE_RULES}
        conditions |= steps

        layout: Layout | None
        if block_size:
            layout = self._layout(block_size, version, cache | steps)
        else:
            layout = self._plain_layout(None)
        return EngineFacts(
            max_context=self._max_context,
            block_size=block_size,
            conditions=conditions,
            layout=layout,
            details={"command": self._server.command if self._server else None, "cache": cache},
            pids=self._server.pids() if self._server else set(),
        )

    def _cache_settings(self) -> dict[str, str]:
        """Return the cache's settings from /metrics. A server with several caches is refused."""
        info = self._metrics("vllm:cache_config_info").get("vllm:cache_config_info", [])
        counters = self._metrics("vllm:prompt_tokens_total").get("vllm:prompt_tokens_total", [])
        # Each data-parallel rank reports under its own "engine" label.
        ranks = {sample.labels.get("engine") for sample in info + counters} - {None}
        self._refuse_ranks(len(ranks))
        return dict(info[0].labels) if info else {}

    def _check_blocks(self, served_blocks: str | None) -> None:
        """Refuse a server whose cache is not of the size that the study sets."""
        wanted = self._study.engine.blocks
        if wanted and str(wanted) != served_blocks:
            raise BadInput(
                f"the study's engine.blocks is {wanted}, and the server has "
                f"{served_blocks}. Start it with --num-gpu-blocks-override {wanted}."
            )

    def _step_settings(self) -> dict[str, Any]:
        """Return the settings that change hits and are not in /metrics.

        Only a server in development mode tells them, and they are None on any other.
        """
        try:
            config = self._client.json("GET", "/server_info?config_format=json").get("vllm_config")
        except Refused:
            config = None
        if not isinstance(config, dict):
            config = {}
        scheduler = config.get("scheduler_config") or {}
        kv_transfer = config.get("kv_transfer_config") or {}
        return {
            "max_num_batched_tokens": scheduler.get("max_num_batched_tokens"),
            "max_num_seqs": scheduler.get("max_num_seqs"),
            "speculation": self._describe_speculation(config.get("speculative_config")),
            "kv_connector": kv_transfer.get("kv_connector"),
        }

    def _describe_speculation(self, config: dict[str, Any] | None) -> str | None:
        """Describe speculative decoding. Without its config, /metrics shows only that it is on."""
        counts_drafts = bool(self._metrics("vllm:spec_decode_num_drafts"))
        if config:
            return f"{config.get('method', '')}, {config.get('num_speculative_tokens', '')} tokens"
        return "on" if counts_drafts else None

    def _layout(self, block_size: int, version: str, reported: dict[str, Any]) -> Layout:
        """Return the cache's layout. What the server reports goes before what the study says."""
        engine = self._study.engine.model_copy(update={"version": version})
        study = self._study.model_copy(update={"engine": engine})
        layout = layout_for(study, self._tokenizer.model_config)
        block_size *= Shape(self._tokenizer.model_config).widening  # It reports the least.
        if "prefix_cache_retention_interval" in reported:
            retention = _whole_number(reported["prefix_cache_retention_interval"])
            layout = replace(layout, retention=retention)

        block_bytes = layout.block_bytes * block_size // layout.block_size
        if str(reported.get("cache_dtype")).startswith(("fp8", "int8")):
            block_bytes = Shape(self._tokenizer.model_config, value_bytes=1).block_bytes(block_size)
        offload_gib = str(reported.get("kv_offloading_size"))
        if block_bytes and re.fullmatch(r"[\d.]+", offload_gib):
            layout = replace(layout, offload_blocks=int(float(offload_gib) * GIB / block_bytes))

        blocks = _whole_number(reported.get("num_gpu_blocks"))
        return replace(
            layout,
            block_size=block_size,
            block_bytes=block_bytes,
            blocks=layout.blocks if blocks is None else blocks,
            batched_tokens=reported["max_num_batched_tokens"] or layout.batched_tokens,
            seqs=reported["max_num_seqs"] or layout.seqs,
        )

    def stop(self) -> None:
        """End the server and its workers if the rig launched it. An attached one keeps running."""
        if self._server:
            self._server.stop()

    def reset(self) -> bool:
        """Empty the server's whole cache, so that no block of attempts hits an earlier one's text.

        It returns False if the server offers no reset, and raises `Refused` if it keeps declining.
        """
        # It answers 200 either way, and declines while the last request's blocks are still held.
        for _ in range(RESET_TRIES):
            try:
                answer = self._client.json("POST", "/reset_prefix_cache?reset_external=true")
            except Refused:  # The route exists only with VLLM_SERVER_DEV_MODE=1.
                return False
            if answer.get("success"):
                return True
            time.sleep(RESET_PAUSE_S)
        raise Refused("vLLM will not reset its cache, because a request is using it.")

    def traffic(self) -> Traffic | None:
        """Return the server's counters for all of its clients, or None if /metrics lacks them.

        The meters compare them with the rig's own calls, to notice another client. `born`, the time
        at which a counter was created, shows a restart.
        """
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
        busy = bool(running or waiting)
        return Traffic(prompt, output, busy, usage, preemptions, born)

    def prompt_text(self, messages: list[Message], tools: Tools) -> str | None:
        """Return the prompt as the server's chat template renders it, or None if it will not tell.

        An attached server may have another template than the rig, and this lets it be checked.
        """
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

    def _generate(
        self, path: str, body: dict[str, Any], salt: str, relayed: Wire | None = None
    ) -> Reply:
        """Send a request. If a server that the rig launched fails, the error shows its log."""
        can_tell_ids = relayed in (None, CHAT)
        if self._study.protocol.design == "fast" and can_tell_ids:
            # The fast design runs many attempts at once, and then sends their calls again one at a
            # time to meter them. It needs the token ids for that.
            body = body | {"return_token_ids": True}
        try:
            return super()._generate(path, body, salt, relayed)
        except EngineFault as fault:
            if self._server and not isinstance(fault, Refused | Busy):
                raise EngineFault(f"{fault}{self._server.tail()}") from None
            raise


def _whole_number(label: str | None) -> int | None:
    """Return the number in a label of /metrics, or None if it is missing or is other text."""
    return int(label) if label and label.isdigit() else None


ENGINE = VllmEngine
