"""Any other server with OpenAI's API that reports cached tokens, such as llama-server."""

from dataclasses import replace
from typing import Any

from rig.core.messages import Message, Tools
from rig.measure.engines.base import EngineFacts, Refused, Reply
from rig.measure.engines.served import ServedEngine


class OpenAIEngine(ServedEngine):
    def start(self) -> EngineFacts:
        self._find_model()
        conditions = {"engine": "an OpenAI-compatible server", "max_context": self._max_context}
        return EngineFacts(self._max_context, None, conditions, layout=self._plain_layout(None))

    def chat(
        self, messages: list[Message], tools: Tools, max_tokens: int, salt: str, prose: bool = False
    ) -> Reply:
        return super().chat([_with_both_names(m) for m in messages], tools, max_tokens, salt, prose)

    def reset(self) -> bool:
        """The API has no way. This is llama-server's, which it offers with --slot-save-path."""
        try:
            for slot in self._client.json("GET", "/slots"):
                self._client.post(f"/slots/{slot['id']}?action=erase")
        except Refused:
            return False
        return True

    def _complete(self, body: dict[str, Any], salt: str) -> Reply:
        """The API does not give the ids that were written, so a bias decides them beforehand."""
        token = int(self._tokenizer.encode("x")[-1])
        answer = self._generate("/v1/completions", body | {"logit_bias": {token: 100}}, salt)
        ids = [token] * answer.output_tokens
        obeyed = answer.message["content"].split() == self._tokenizer.decode(ids).split()
        return replace(answer, token_ids=ids if obeyed else [])


def _with_both_names(message: Message) -> Message:
    reasoning = message.get("reasoning")
    return {**message, "reasoning_content": reasoning} if reasoning else message


ENGINE = OpenAIEngine
