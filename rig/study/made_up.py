"""Makes up the work of `rig calibrate` and `rig verify`, sized to the engine's speed.

`MadeUpCalls` has a task for each shape of call: its prompt's size, the uncached share of that, and
its reply's length. `MadeUpTurns` has conversations like an agent's, for policies to edit.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from itertools import product
from random import Random
from typing import Any

import numpy as np

from rig.core.checklist import Checklist
from rig.core.clock import now_s
from rig.core.ids import digest, new_id
from rig.core.messages import Request
from rig.logs.builder import Builder
from rig.logs.load import Recordings
from rig.logs.trace import Trace
from rig.logs.workload import TraceWorkload
from rig.measure.call.branches import Conversations
from rig.measure.call.conversation import Conversation
from rig.measure.call.sender import Sender
from rig.measure.engines.base import ContextOverflow
from rig.measure.workload import Work
from rig.record.kind import REPLAY, SCRIPTED_STUDY
from rig.tokens.tokenizer import Tokenizer

WORDS = "the file test value return error line name self data list path for if in not".split()  # noqa: SIM905
# A shape is the prompt as a share of the largest, the uncached share of that prompt, and whether
# the reply is long.
SHAPES = {
    f"context-{context}-uncached-{new}-{'long' if long else 'short'}": (context, new, long)
    for new, long, context in product((0.02, 0.2, 0.8), (False, True), (1, 0.1, 0.4))
}
PROMPT_LENGTHS = {1: "the longest", 0.4: "medium", 0.1: "the shortest"}

# These sizes are in tokens.
SMALLEST_PROMPT = 128
LARGEST_PROMPT = 131_072
SHORT_REPLY = 2
LONGEST_REPLY = 1024
TIMING_TOKENS = 16  # of a small prompt or reply that times the engine
FIRST_TIMED_PROMPT = 256
LARGEST_TIMED_PROMPT = 16384
LONGEST_OUTPUT = 2000  # of a made-up command
LONGEST_TURN_REPLY = 200

SPARE_SLOTS = 2  # of time, beside the one slot that each shape gets
PROMPT_GROWTH = 1.5  # from one try to the next, in the search for the largest prompt
PROMPT_SHARE = 0.95  # of the largest size that fitted, which a prompt and its reply may fill
TIMED_PREFILL_S = 0.3  # A prefill that takes this long is enough to time.
CONVERSATIONS = 12
CALLS = 10  # in each conversation
# A mean attempt prefills this many outputs' worth: ten under eager, and about 35 under mask-5.
PREFILLED_OUTPUTS = 18
FEWEST_OUTPUT_WORDS = 30


@dataclass(frozen=True)
class _Work:
    play: Callable[[], str]
    tool_s = 0.0
    format_errors = 0
    patch = None

    def trajectory(self) -> dict[str, Any]:
        """Return nothing. The loop asks every work for one, and made-up calls have none to keep."""
        return {}


class MadeUpCalls(TraceWorkload):
    def __init__(self, minutes: float) -> None:
        super().__init__(Recordings([Trace(name, name) for name in SHAPES]), SCRIPTED_STUDY)
        self.details = {}
        self._slot_s = 60 * minutes / (len(SHAPES) + SPARE_SLOTS)
        """The time that each shape may take."""
        self._random = Random(0)
        self._largest_prompt = 0
        self._long_reply = 0
        """Both sizes are in tokens, and are found in the first attempt."""
        self._reply_token = 0
        self._tokens_per_word = 1.0

    def fingerprint(self) -> str:
        """Return a hash of the shapes and their time, by which a resumed run knows its work."""
        return digest([SHAPES, self._slot_s])

    def label_of(self, task: str) -> str:
        """Return a shape in words."""
        prompt_share, uncached_share, has_long_reply = SHAPES[task]
        replies = "long" if has_long_reply else "short"
        prompts = f"{PROMPT_LENGTHS[prompt_share]} prompts ({uncached_share:.0%} uncached)"
        return f"{prompts} with {replies} replies"

    def pretokenize(self, task: str, tokenizer: Tokenizer) -> None:
        """Before an attempt is timed, learn the tokens per word and a token to fill replies."""
        ids = tokenizer.encode(" ".join(WORDS))
        self._reply_token = int(ids[-1])
        self._tokens_per_word = len(ids) / len(WORDS)

    def work(self, task: str, conversations: Conversations) -> AbstractContextManager[Work]:
        """Begin a conversation, and return the work that will send the calls of this shape.

        The loop takes a context so that a workload can clear up, but here there is nothing to
        clear.
        """
        conversation = conversations.begin()
        return nullcontext(_Work(lambda: self._play(conversation, *SHAPES[task])))

    def _play(
        self, conversation: Conversation, prompt_share: float, uncached_share: float, long: bool
    ) -> str:
        """Make a cold call, and then calls that keep its start, until the shape's time is up."""
        if not self._largest_prompt:
            self._size_up(conversation)
        prompt_tokens = prompt_share * self._largest_prompt
        reply_tokens = self._long_reply if long else SHORT_REPLY
        end_s = now_s() + self._slot_s
        kept = self._text(prompt_tokens * (1 - uncached_share))
        self._send(conversation, kept, "Go on.", SHORT_REPLY)
        # There is always one such call, and another while at least half of it would fit.
        took_s = 0.0
        while now_s() + took_s / 2 < end_s or not took_s:
            fresh = self._text(prompt_tokens * uncached_share)
            took_s = self._send(conversation, kept, fresh, reply_tokens)
        return "Completed"

    def _size_up(self, conversation: Conversation) -> None:
        """Find the reply and the prompt that each take about a third of a shape's time."""
        reply_s = self._send(conversation, "", "Go on.", TIMING_TOKENS)
        tokens_in_time = int(TIMING_TOKENS * self._slot_s / 3 / reply_s)
        self._long_reply = max(TIMING_TOKENS, min(LONGEST_REPLY, tokens_in_time))
        size = float(SMALLEST_PROMPT)
        fitted = SMALLEST_PROMPT
        with suppress(ContextOverflow):
            while size <= LARGEST_PROMPT:
                took_s = self._send(conversation, self._text(size), "Go on.", 1)
                fitted = int(size)
                if took_s > self._slot_s / 3:
                    break
                size *= PROMPT_GROWTH
        self._long_reply = min(self._long_reply, fitted // 2)
        self._largest_prompt = int(PROMPT_SHARE * fitted) - self._long_reply

    def _text(self, tokens: float) -> str:
        """Return random words that come to about this many tokens."""
        words = max(1, int(tokens / self._tokens_per_word))
        return " ".join(self._random.choices(WORDS, k=words))

    def _send(self, conversation: Conversation, kept: str, fresh: str, output: int) -> float:
        """Send `kept` and then `fresh`, for a reply of `output` tokens, and return the seconds."""
        messages = [{"role": "system", "content": kept}, {"role": "user", "content": fresh}]
        start_s = now_s()
        conversation.as_recorded(Request(messages, output_ids=[self._reply_token] * output))
        return now_s() - start_s


class MadeUpTurns(TraceWorkload):
    def __init__(self, attempt_s: float) -> None:
        names = [f"conversation-{number}" for number in range(CONVERSATIONS)]
        super().__init__(Recordings([Trace(name, name) for name in names]), REPLAY)
        self._attempt_s = attempt_s
        self._written = False

    def meet_engine(
        self, sender: Sender, tokenizer: Tokenizer, max_context: int, checks: Checklist
    ) -> None:
        """Time the engine, and write conversations that prefill and decode for half each.

        Each is then about `attempt_s` long, however fast the engine is.
        """
        if self._written:  # The engine was started again.
            return
        ids = tokenizer.encode(" ".join(WORDS))

        def seconds(prompt_tokens: int, reply_tokens: int) -> float:
            """Time a request of these sizes, sent under a new salt so that it cannot hit."""
            start_s = now_s()
            sender.extend(np.resize(ids, prompt_tokens), np.resize(ids, reply_tokens), new_id())
            return now_s() - start_s

        seconds(TIMING_TOKENS, SHORT_REPLY)  # The first request is slower, so it does not count.
        size = min(FIRST_TIMED_PROMPT, max_context // 4)
        prefill_s = seconds(size, 1)
        while prefill_s < TIMED_PREFILL_S and size * 4 < min(max_context, LARGEST_TIMED_PROMPT):
            size *= 2
            prefill_s = seconds(size, 1)
        decode_token_s = seconds(TIMING_TOKENS, TIMING_TOKENS) / TIMING_TOKENS

        half_s = self._attempt_s / 2
        # On average, the outputs fill at most a third of the context, and the replies a sixth.
        room = max_context / CALLS / 3
        output_tokens = min(half_s * size / prefill_s / PREFILLED_OUTPUTS, LONGEST_OUTPUT, room)
        reply_tokens = min(half_s / decode_token_s / CALLS, LONGEST_TURN_REPLY, room / 2)
        words_per_token = len(WORDS) / len(ids)
        output_words = max(FEWEST_OUTPUT_WORDS, output_tokens * words_per_token)
        reply_words = reply_tokens * words_per_token
        for name in self._traces:
            self._traces[name] = _conversation(name, output_words, reply_words)
        self._written = True


def _conversation(name: str, output_words: float, reply_words: float) -> Trace:
    """Return a conversation of random words, seeded by its name, with about these sizes."""
    random = Random(name)
    log = Builder()
    # Some read much and say little, and some the reverse, so that a profile can tell them apart.
    output_scale = random.uniform(0.5, 1.5)
    reply_scale = random.uniform(0.5, 1.5)

    def text(words: float) -> str:
        """Return random words, within 30% of this many so that turns differ, and at least one."""
        count = max(1, int(words * random.uniform(0.7, 1.3)))
        return " ".join(random.choices(WORDS, k=count))

    log.say("user", f"{name}: {text(output_words)}")
    for _ in range(CALLS):
        log.reply({"role": "assistant", "content": text(reply_scale * reply_words)})
        log.observe("", text(output_scale * output_words))
    log.trace.id = log.trace.repo = name
    log.trace.keep_first(CALLS)
    return log.trace
