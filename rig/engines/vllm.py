"""vLLM, launched by the rig or attached to by URL."""

from pathlib import Path
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from rig.engines.base import ContextOverflow, EngineFacts, EngineFault, Reply
from rig.engines.client import Client, Refused
from rig.engines.server import Server
from rig.errors import BadInput
from rig.policies.history import Message, Tools
from rig.study import Study
from rig.tokens.tokenizer import Ids


class VllmEngine:
    def __init__(self, study: Study, log: Path) -> None:
        self._study = study
        self._server = None if study.engine.url else Server(study, log)
        self._client = Client(study.engine.url or "", study.engine.timeout_s)
        self._model = study.model
        self._max_context = 0

    def start(self) -> EngineFacts:
        if self._server:
            self._client = Client(self._server.launch(), self._study.engine.timeout_s)
            self._server.wait_until(lambda: self._client.get("/health"))
        served = self._served_model()
        self._model, self._max_context = served["id"], served["max_model_len"]
        wanted = self._study.engine.max_context
        if wanted not in (None, self._max_context):
            raise BadInput(
                f"the study's engine.max_context is {wanted}, and the server's "
                f"--max-model-len is {self._max_context}. Make them agree."
            )
        cache = self._cache_config()
        block_size = int(cache["block_size"]) if cache.get("block_size", "").isdigit() else None
        return EngineFacts(
            max_context=self._max_context,
            block_size=block_size,
            conditions={
                "engine": f"vLLM {self._client.json('GET', '/version')['version']}",
                "block_size": block_size,
                "max_context": self._max_context,
                "cache_dtype": cache.get("cache_dtype"),
            },
            details={"command": self._server.command if self._server else None, "cache": cache},
            pids=self._server.pids() if self._server else set(),
        )

    def stop(self) -> None:
        self._client.close()
        if self._server:
            self._server.stop()

    def chat(self, messages: list[Message], tools: Tools, max_tokens: int, salt: str) -> Reply:
        agent = self._study.agent
        body: dict[str, Any] = {
            "messages": messages,
            # vLLM trims this to the room left, but refuses a figure above the whole window.
            "max_tokens": min(max_tokens, self._max_context - 1),
            "temperature": agent.temperature,
            "chat_template_kwargs": self._study.chat_template_kwargs,
        }
        if tools and agent.force_tool_call:
            strict = [{**tool, "function": {**tool["function"], "strict": True}} for tool in tools]
            choice = {"type": "function", "function": {"name": tools[0]["function"]["name"]}}
            body |= {"tools": strict, "tool_choice": choice}
        elif tools:
            body["tools"] = tools
        return self._generate("/v1/chat/completions", body, salt)

    def extend(self, prompt: Ids, reply: Ids, salt: str) -> Reply:
        if len(prompt) + len(reply) > self._max_context:  # vLLM would cut the reply in silence
            raise ContextOverflow(f"{len(prompt)} tokens, in a context of {self._max_context}")
        body = {
            "prompt": prompt.tolist(),
            "max_tokens": len(reply),
            "ignore_eos": True,
            "temperature": 0,
            "return_token_ids": True,
        }
        answer = self._generate("/v1/completions", body, salt)
        if (answer.prompt_tokens, len(answer.token_ids)) != (len(prompt), len(reply)):
            raise EngineFault(
                f"asked to continue {len(prompt)} tokens by {len(reply)}, the engine "
                f"read {answer.prompt_tokens} and gave the ids of {len(answer.token_ids)}."
            )
        return answer

    def _generate(self, path: str, body: dict[str, Any], salt: str) -> Reply:
        try:
            return self._client.generate(path, {**body, "model": self._model, "cache_salt": salt})
        except EngineFault as fault:
            if self._server and not isinstance(fault, Refused):
                raise EngineFault(f"{fault}{self._server.tail()}") from None
            raise

    def _served_model(self) -> dict[str, Any]:
        models: list[dict[str, Any]] = self._client.json("GET", "/v1/models").get("data", [])
        for model in models:
            if self._study.model in (model["id"], model.get("root")) and "max_model_len" in model:
                return model
        names = ", ".join(f"'{model['id']}'" for model in models) or "no model"
        raise BadInput(
            f"{self._client.url} is not a vLLM that serves '{self._study.model}': it has {names}. "
            "Name the right one with --model."
        )

    def _cache_config(self) -> dict[str, str]:
        for family in text_string_to_metric_families(self._client.get("/metrics")):
            if family.name == "vllm:cache_config_info" and family.samples:
                return dict(family.samples[0].labels)
        return {}
