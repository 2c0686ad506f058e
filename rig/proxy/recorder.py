"""Writes each call that passes the proxy into a run's folder."""

import json
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any, Literal

from rig.core.clock import now_s
from rig.core.ids import digest
from rig.core.messages import Message, Usage
from rig.core.terminal import plain, say
from rig.record.folder import RunFolder
from rig.record.schema import MANIFEST, Block, Call, Line, Manifest, Relayed
from rig.wire.base import Parsed
from rig.workloads.traces.threads import Prefixes, Thread, Untangler, key_of

MOST_CONVERSATIONS = 1024
MOST_KEYS = 20_000
NO_MODEL_YET = "no call yet"


@dataclass
class Prompt:
    parsed: Parsed
    prefixes: Prefixes

    @classmethod
    def of(cls, parsed: Parsed) -> "Prompt":
        # Each model has a cache of its own, and so has each salt.
        salt = digest([parsed.body.get("model"), parsed.body.get("cache_salt")])
        return cls(parsed, Prefixes([piece.message for piece in parsed.pieces], parsed.tools, salt))


@dataclass
class Passage:
    """One call to the server, filled in as it goes."""

    kind: Literal["agent", "policy"] = "agent"
    sent: Prompt | None = None
    start_s: float = field(default_factory=now_s)
    first_token_s: float | None = None
    end_s: float | None = None
    reply: Message | None = None
    usage: Usage | None = None
    error: str | None = None
    flags: list[str] = field(default_factory=list)


class Recorder:
    def __init__(self, store: RunFolder, manifest: Manifest, block: Block, text: bool) -> None:
        self._store, self._manifest, self._block, self._text = store, manifest, block, text
        self._untangler = Untangler(MOST_CONVERSATIONS)
        self._written: OrderedDict[str, None] = OrderedDict()
        self.lost = 0
        """How many lines could not be written."""

    def keep(self, line: Line) -> bool:
        """The agent's work goes on even if its record cannot."""
        try:
            self._store.append(line)
        except OSError as error:
            if not self.lost:
                say(f"Warning: calls pass on unrecorded, since {error}.")
            self.lost += 1
            self._written.clear()
            return False
        return True

    def record(self, received: Prompt | None, passages: list[Passage]) -> None:
        """A client's request, as the policy's own calls and then the one that was sent on."""
        thread = self._untangler.place(received.prefixes) if received else Thread()
        thread.reply, thread.failed = passages[-1].reply, bool(passages[-1].error)
        model = plain(str(received.parsed.body.get("model")))[:200] if received else NO_MODEL_YET
        for passage in passages:
            thread.counts["calls"] += 1
            line = Relayed(attempt_id=thread.attempt, call=thread.counts["calls"], model=model)
            line.flags = list(map(plain, passage.flags))
            line.edited = passage.kind == "agent" and passage.sent is not received
            if self._text and received and passage.sent and not passage.error:
                line.salt, line.sent = str(received.prefixes.salt), self._keys(passage.sent, line)
                line.received = self._keys(received, line) if line.edited else None
                if passage.reply:
                    line.reply = self._key(key_of(passage.reply), passage.reply, line)
            if self.keep(line):
                self.keep(self._call(thread, passage))
        if self._manifest.study["model"] == NO_MODEL_YET and received and not self.lost:
            self._manifest.study["model"] = model
            self._store.save(MANIFEST, self._manifest.model_dump_json(indent=2))

    def _keys(self, prompt: Prompt, line: Relayed) -> list[str]:
        prefixes = prompt.prefixes
        keys = [prefixes.first[0], *prefixes.each]
        items: list[Any] = [prompt.parsed.tools, *prefixes.messages]
        return [self._key(key, item, line) for key, item in zip(keys, items, strict=True)]

    def _key(self, hashed: bytes, item: Any, line: Relayed) -> str:
        if (key := hashed.hex()) not in self._written:
            line.texts[key], self._written[key] = json.dumps(item), None
            if len(self._written) > MOST_KEYS:
                self._written.popitem(last=False)
        self._written.move_to_end(key)
        return key

    def _call(self, thread: Thread, passage: Passage) -> Call:
        usage = passage.usage
        return Call(
            attempt_id=thread.attempt,
            block=self._block.block,
            arm=self._block.arm,
            task=f"conversation-{thread.attempt}",
            call=thread.counts["calls"],
            kind=passage.kind,
            source="measured",
            start_s=passage.start_s,
            end_s=passage.end_s,
            prompt_tokens=usage.prompt_tokens if usage else None,
            cached_tokens=usage.cached_tokens if usage else None,
            output_tokens=usage.output_tokens if usage else None,
            written_tokens=usage.written_tokens if usage else None,
            first_token_s=passage.first_token_s,
            error=passage.error,
            conversation=thread.name,
            parent=thread.parent,
        )
