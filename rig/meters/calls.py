"""The only way to an engine's model: each request that passes here gets a line in the record."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal
from uuid import uuid4

from rig.engines.base import ContextOverflow, Engine, EngineFault, Reply
from rig.meters.clock import now_s
from rig.policies.history import Message, Tools
from rig.record.schema import Call, Source
from rig.tokens.tokenizer import Ids

ID_LENGTH = 12


def new_id() -> str:
    return uuid4().hex[:ID_LENGTH]


@dataclass
class Caller:
    """Makes the requests of one attempt, or set-up requests, which belong to none."""

    engine: Engine
    keep: Callable[[Call], None]
    source: Source
    block: str | None = None
    arm: str | None = None
    task: str | None = None
    attempt_id: str | None = None
    output_is_known: bool = True
    """False while a log's requests lack their replies, and one token stands in for each."""
    for_policy: bool = False
    """True during a policy's own call, which is answered in prose."""
    calls: int = 0
    prompt_tokens: int = 0
    output_tokens: int = 0
    hits: list[int] = field(default_factory=list)

    def chat(self, messages: list[Message], tools: Tools, max_tokens: int, salt: str) -> Reply:
        return self._recorded(
            lambda: self.engine.chat(messages, tools, max_tokens, salt, self.for_policy)
        )

    def extend(self, prompt: Ids, reply: Ids, salt: str) -> Reply:
        return self._recorded(lambda: self.engine.extend(prompt, reply, salt))

    def _recorded(self, request: Callable[[], Reply]) -> Reply:
        self.calls += 1
        kind: Literal["agent", "policy", "setup"] = "policy" if self.for_policy else "agent"
        kind = kind if self.attempt_id else "setup"
        start_s = now_s()
        reply, error, tokens = None, None, None
        try:
            reply = request()
        except ContextOverflow:
            error, tokens = "ContextOverflow", 0  # refused, so known to have computed nothing
            raise
        except BaseException as other:
            error = type(other).__name__
            raise
        finally:
            timed = self.source != "predicted"
            output = reply.output_tokens if reply else tokens
            self.keep(
                Call(
                    attempt_id=self.attempt_id,
                    block=self.block,
                    arm=self.arm,
                    task=self.task,
                    call=self.calls,
                    kind=kind,
                    source=self.source,
                    start_s=start_s if timed else None,
                    end_s=now_s() if timed else None,
                    prompt_tokens=reply.prompt_tokens if reply else tokens,
                    cached_tokens=reply.cached_tokens if reply else tokens,
                    output_tokens=output if timed or self.output_is_known else None,
                    first_token_s=reply.first_token_s if reply else None,
                    finish_reason=reply.finish_reason if reply else None,
                    error=error,
                )
            )
        self.prompt_tokens += reply.prompt_tokens
        self.output_tokens += reply.output_tokens
        if kind != "setup" and reply.cached_tokens is None:
            raise EngineFault("the engine stopped reporting cached tokens.")
        self.hits.append(reply.cached_tokens or 0)
        return reply
