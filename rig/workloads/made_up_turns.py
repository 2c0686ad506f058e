"""The work of `rig verify`: made-up conversations, as large as the engine's speed allows."""

from random import Random

import numpy as np

from rig.calls.sender import Sender
from rig.core.clock import now_s
from rig.core.ids import new_id
from rig.tokens.tokenizer import Tokenizer
from rig.workloads.made_up_calls import WORDS
from rig.workloads.trace_workload import TraceWorkload
from rig.workloads.traces.builder import Builder
from rig.workloads.traces.load import Recordings
from rig.workloads.traces.trace import Trace

CONVERSATIONS, CALLS = 12, 10
PREFILLED = 18  # outputs' worth in a mean attempt: ten under eager, and about 35 under mask-5
LONGEST_OUTPUT, LONGEST_REPLY = 2000, 200


class MadeUpTurns(TraceWorkload):
    def __init__(self, attempt_s: float) -> None:
        names = [f"conversation-{number}" for number in range(CONVERSATIONS)]
        super().__init__(Recordings([Trace(name, name) for name in names]), "replayed")
        self._attempt_s = attempt_s
        self._written = False

    def meet_engine(self, sender: Sender, tokenizer: Tokenizer, max_context: int) -> None:
        """Time the engine, and write conversations that prefill and decode for half each."""
        if self._written:  # the engine was started again
            return
        words = tokenizer.encode(" ".join(WORDS))

        def seconds(prompt: int, reply: int) -> float:
            start_s = now_s()
            sender.extend(np.resize(words, prompt), np.resize(words, reply), new_id())
            return now_s() - start_s

        seconds(16, 2)  # the first request is slower
        size = min(256, max_context // 4)
        while (prefill_s := seconds(size, 1)) < 0.3 and size * 4 < min(max_context, 16384):
            size *= 2
        half_s, decode_s = self._attempt_s / 2, seconds(16, 16) / 16
        room = max_context / CALLS / 3
        output = min(half_s * size / prefill_s / PREFILLED, LONGEST_OUTPUT, room)
        reply = min(half_s / decode_s / CALLS, LONGEST_REPLY, room / 2)
        words_per_token = len(WORDS) / len(words)
        for name in self._traces:
            self._traces[name] = _conversation(
                name, max(30, output * words_per_token), reply * words_per_token
            )
        self._written = True


def _conversation(name: str, output_words: float, reply_words: float) -> Trace:
    random, log = Random(name), Builder()
    # Some read much and say little, and some the reverse, so that a profile can tell them apart.
    reads, says = random.uniform(0.5, 1.5), random.uniform(0.5, 1.5)

    def text(words: float) -> str:
        return " ".join(random.choices(WORDS, k=max(1, int(words * random.uniform(0.7, 1.3)))))

    log.say("user", f"{name}: {text(output_words)}")
    for _ in range(CALLS):
        log.reply({"role": "assistant", "content": text(says * reply_words)})
        log.observe("", text(reads * output_words))
    log.trace.id = log.trace.repo = name
    log.trace.keep_first(CALLS)
    return log.trace
