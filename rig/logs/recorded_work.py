"""Plays one recording's calls under one policy. No command is run.

A *trace* is one recording. An *aside* is a logged call that was paid for and is in no history. A
*request log* lists whole requests, where other traces have *turns* over one growing history. The
*proxy* is `rig proxy`, which runs a policy between a live agent and its provider.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from rig.cache.provider import ProviderCache
from rig.core.messages import MAIN, Action
from rig.logs.provider import LoggedProvider
from rig.logs.requests import turn_of
from rig.logs.sizes import Sizes
from rig.logs.stored_trajectory import stored_trajectory
from rig.logs.trace import Trace, Turn
from rig.measure.call.branches import Conversations
from rig.measure.call.conversation import Conversation
from rig.measure.engines.base import ContextOverflow
from rig.policies.guard import OutOfTime
from rig.policies.view import Recording
from rig.record.context_windows import NEAR, window_of
from rig.record.prices import Prices, price_for_policy
from rig.wire.providers import own_name

# From this share of the window, a history that was compacted counts as full. A shorter one was
# compacted by choice, which needs no count.
FULL_SHARE_OF_WINDOW = 0.7


@dataclass
class AsLogged:
    """The settings of a prediction that is about the logs' own provider."""

    prices: Prices | None
    max_context: int | None
    longest_prompts: Mapping[str | None, int]
    """The tokens of each model's longest prompt, in all of the logs."""
    _sizes: dict[str, dict[str, Sizes]] = field(default_factory=dict)

    def sizes_of(self, trace: Trace) -> dict[str, Sizes]:
        """Returns the message sizes of each of a trace's conversations, by its name.

        Only the last trace's are kept, since a recording's arms are played in a row.
        """
        if trace.id not in self._sizes:
            sizes = {conversation.name: Sizes(conversation) for conversation in trace.conversations}
            self._sizes = {trace.id: sizes}
        return self._sizes[trace.id]


class RecordedWork:
    """One attempt, which sends a trace's calls again with their logged replies."""

    tool_s = 0.0
    patch = None

    def __init__(
        self,
        trace: Trace,
        conversations: Conversations,
        as_logged: AsLogged | None,
        at_logged_times: bool,
    ) -> None:
        """With `as_logged`, a model of the logs' own provider answers in the place of an engine.

        With `at_logged_times`, a request log is sent at its own times, so that its requests overlap
        and queue.
        """
        self._trace = trace
        self._conversations = conversations
        self._as_logged = as_logged
        self._at_logged_times = at_logged_times
        self.format_errors = 0
        conversations.preload = trace.preload
        self._provider: LoggedProvider | None = None
        if as_logged:
            self._provider = LoggedProvider(
                trace, as_logged.sizes_of(trace), as_logged.max_context, conversations.shared.salt
            )
            conversations.shared.provider = self._provider
        self._by_name = {MAIN: conversations.begin(_recording(trace, as_logged))}

    def play(self) -> str:
        """Sends all of the trace's calls, and returns the attempt's exit status."""
        main = self._by_name[MAIN]
        if self._at_logged_times:
            main.at_their_times(self._trace.requests)
            has_failed_call = any(call.error for call in main.sender.calls)
            return "ContextOverflow" if has_failed_call else "Completed"
        try:
            self._play_requests(main)
            self._play_turns()
            self._play_asides(main)
        except ContextOverflow:
            return "ContextOverflow"
        except OutOfTime:
            return "TimeExceeded"
        return "Completed"

    def _play_requests(self, main: Conversation) -> None:
        """Sends a request log's requests as they were recorded."""
        for request in self._trace.requests:
            as_trace = Trace(messages=request.messages or [], tools=request.tools)
            as_turn = turn_of(request, request.reply, request.pause_s)
            self._announce(as_trace, as_turn, main)
            main.as_recorded(request)

    def _play_turns(self) -> None:
        """Sends the turns of all conversations in their logged order, each through the policy."""
        actions_by_name: dict[str, dict[int, Action]] = defaultdict(dict)
        for trace, turn in self._trace.calls():
            conversation = self._conversation_of(trace)
            actions_so_far = actions_by_name[trace.name]
            for index in range(len(conversation.history), turn.history):
                if index in trace.actions:
                    actions_so_far[index] = trace.actions[index]
            history = trace.messages[: turn.history]
            self._announce(trace, turn, conversation)
            conversation.fixed(history, actions_so_far, trace.tools, turn.reply, turn.pause_s)
            if _was_format_error(trace, turn):
                self.format_errors += 1

    def _play_asides(self, main: Conversation) -> None:
        """Charges the asides. They have counts and no text, so only the logs' provider can."""
        if not self._provider:
            return
        for aside in self._trace.asides:
            main.note(prompt=None, tools=None)
            keeps_cache = next(main.shared.cache_kept)
            main.sender.send(partial(self._provider.aside, aside, keeps_cache), "aside")

    def _announce(self, trace: Trace, turn: Turn, conversation: Conversation) -> None:
        """Tells the provider which logged call comes next, and the policy what that will meet."""
        if not self._as_logged or not self._provider:
            return
        rules, has_long_lifetime = self._provider.next_call(trace, turn)
        # The policy gets what the proxy would give it: rough sizes, and the last call's counts.
        conversation.view.learns_from_counts = True
        cache = conversation.view.cache
        assert isinstance(cache.model, ProviderCache)
        cache.model.rules = rules
        if conversation.view.policy.sees_cache:
            price = price_for_policy(self._as_logged.prices, turn.model, turn.at_s)
            cache.price = price.for_lifetime(has_long_lifetime)

    def _conversation_of(self, trace: Trace) -> Conversation:
        """Returns the conversation that plays a trace, which branches off at its first call."""
        if trace.name not in self._by_name:
            parent = self._by_name.get(trace.parent or MAIN, self._by_name[MAIN])
            recording = _recording(trace, self._as_logged)
            self._by_name[trace.name] = self._conversations.branch(parent, trace.name, recording)
        return self._by_name[trace.name]

    def trajectory(self) -> dict[str, Any]:
        """Returns the document that the run's record keeps of this attempt."""
        return stored_trajectory(self._trace, with_counts=bool(self._as_logged))


def _was_format_error(trace: Trace, turn: Turn) -> bool:
    """Tells whether the history goes on without a turn's reply, as after a malformed one.

    Each attempt reports the number of such replies, as a live agent's does.
    """
    history_goes_on = turn.history < len(trace.messages)
    return history_goes_on and trace.messages[turn.history]["role"] != "assistant"


def _recording(trace: Trace, as_logged: AsLogged | None) -> Recording:
    """Returns a conversation in the form in which a policy's host takes it."""
    stops_at = _near_window_from(trace, as_logged.longest_prompts) if as_logged else math.inf
    return Recording(
        messages=trace.messages,
        actions=trace.actions,
        lengths=[turn.history for turn in trace.turns],
        replies=[turn.reply for turn in trace.turns],
        binds_thinking=trace.binds_thinking,
        stops_at=stops_at,
    )


def _near_window_from(trace: Trace, longest_prompts: Mapping[str | None, int]) -> float:
    """Returns the number of messages from which the proxy would send the history unedited.

    The proxy stops editing near the model's context window. If that is never, this is infinite.
    """
    for turn in trace.turns:
        if not turn.usage or not own_name(turn.model):
            continue
        window_tokens = window_of(turn.model, longest_prompts[turn.model])
        # Before it compacts a full history, the agent must have been told its size.
        precedes_summary = trace.ends_in_summary and turn is trace.turns[-1]
        threshold = FULL_SHARE_OF_WINDOW if precedes_summary else NEAR
        if turn.usage.prompt_tokens / window_tokens >= threshold:
            return turn.history
    return math.inf
