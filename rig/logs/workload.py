"""Offers recordings as the tasks of `rig replay` and `rig predict`.

A *trace* is one recording, and each is a task of the workload. An *attempt* plays one task under
one policy. A *request log* lists whole requests, where other traces have *turns* over one growing
history.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import copy
from dataclasses import asdict, replace
from functools import cached_property
from itertools import product, takewhile
from os.path import commonprefix
from pathlib import PureWindowsPath
from random import Random
from statistics import median_low
from typing import Any, TypeVar

from rig.core.checklist import Checklist
from rig.core.ids import digest
from rig.core.messages import Message, Request
from rig.core.notes import Note, note
from rig.logs.compactions import usual_compaction
from rig.logs.gaps import about_gaps
from rig.logs.load import Recordings
from rig.logs.provider_notes import about_reading
from rig.logs.recorded_work import AsLogged, RecordedWork
from rig.logs.stored_trajectory import messages_with_last_reply
from rig.logs.trace import Trace, Turn
from rig.measure.call.branches import Conversations
from rig.measure.call.token_substitution import OtherAgent
from rig.measure.workload import Work, Workload
from rig.record.kind import RunKind
from rig.record.schema import TaskEntry
from rig.tokens.template_checks import check_template_on_recordings
from rig.tokens.tokenizer import Tokenizer

Call = TypeVar("Call", Turn, Request)
PAUSE_VARIATION = 0.25  # In `out_of_step`, a pause changes by up to this share of its length.
LONGEST_WORKING_PAUSE_S = 300
# This character is for private use, so no task is expected to have it.
UNLIKE_ANY_TASK = "\ue000"


class TraceWorkload(Workload):
    """A workload that has one task for each recording."""

    def __init__(self, recordings: Recordings, kind: RunKind, notes: Sequence[Note] = ()) -> None:
        self.recordings = recordings
        self._traces = {trace.id: trace for trace in recordings.traces}
        self.kind = kind
        self.memories = {}
        self.own: AsLogged | None = None
        """This is set where the logs' own provider answers in the place of an engine."""
        self.at_logged_times = False
        self.one_history = not any(trace.requests or trace.others for trace in recordings.traces)
        self.tasks = [_task_of(trace) for trace in recordings.traces]
        self._compaction = usual_compaction(recordings.traces)
        self.details: dict[str, Any] = {
            "recordings": _summary_of(recordings),
            "compaction": asdict(self._compaction),
        }
        self.notes = [*notes, *about_gaps(recordings.gaps)]
        self.notes += about_reading(recordings)

    def fingerprint(self) -> str:
        """Returns a hash of the tasks' content alone, so that renaming a file changes nothing.

        A resumed run knows by it that its tasks are the same. Agents that start apart (`spread_s`)
        give other results, so that counts as other work.
        """
        contents = sorted(str(task.content) for task in self.tasks)
        if self.spread_s:
            contents.append("agents start apart")
        return digest(contents)

    def keep_names(self, stored: Sequence[TaskEntry]) -> None:
        """Gives the recordings the names that a stored run has for them, matching by content.

        A resumed run's results go by those names, and the files may have been renamed since.
        """
        by_content = defaultdict(list)
        for task in self.tasks:
            by_content[task.content].append(self._traces[task.id])
        self._traces = {}
        for task in stored:
            trace = by_content[task.content].pop(0)
            self._traces[task.id] = replace(trace, id=task.copy_of or task.id)
        self.tasks = list(stored)

    def with_agents(self, count: int) -> "TraceWorkload":
        """Returns the same work with at least `count` tasks, by adding whole sets of copies.

        More agents may be meant to run at once than there are recordings. Whole sets keep the mix
        of recordings the same.
        """
        sets = math.ceil(count / len(self.tasks))
        enlarged = copy(self)
        enlarged.tasks = list(self.tasks)
        enlarged._traces = dict(self._traces)
        for number, task in product(range(1, sets), self.tasks):
            name = f"{task.id}, copy {number}"
            content = digest([task.content, number])
            entry = TaskEntry(id=name, repo=task.repo, content=content, copy_of=task.id)
            enlarged.tasks.append(entry)
            enlarged._traces[name] = replace(self._traces[task.id], copy=number)
        if sets > 1:
            enlarged.notes = [*self.notes, note("copies", agents=sets)]
        return enlarged

    def out_of_step(self, length_s: float, pause_share: float = 1) -> "TraceWorkload":
        """Returns the same work as it would meet a server that has long been in use.

        Its agents are at any point of conversations that last `length_s`. Their pauses vary at
        random, so that no two keep the same time, and are scaled by `pause_share`. All are at work,
        so a break, in which the user was away, becomes a pause of the usual length.

        `rig capacity` uses this to find how many agents a server can hold.
        """
        random = Random(0)
        pauses_s = [call.pause_s for call in self.recordings.calls if call.pause_s]
        usual_s = median_low(pauses_s or [0])

        def with_varied_pause(call: Call) -> Call:
            """Returns a copy of the call with its pause, if it has one, scaled at random."""
            factor = random.uniform(1 - PAUSE_VARIATION, 1 + PAUSE_VARIATION)
            if not call.pause_s:
                return replace(call)
            pause_s = usual_s if call.pause_s > LONGEST_WORKING_PAUSE_S else call.pause_s
            return replace(call, pause_s=pause_s * factor * pause_share)

        def with_varied_pauses(trace: Trace) -> Trace:
            """Returns a copy of the trace with every pause varied, in its other conversations
            too."""
            turns = list(map(with_varied_pause, trace.turns))
            requests = list(map(with_varied_pause, trace.requests))
            others = list(map(with_varied_pauses, trace.others))
            return replace(trace, turns=turns, requests=requests, others=others)

        varied = copy(self)
        varied._traces = {name: with_varied_pauses(trace) for name, trace in self._traces.items()}
        varied.spread_s = length_s
        return varied

    @property
    def usual_pause_s(self) -> float:
        """Returns the mean length of the pause that an agent is in, at a moment chosen at random.

        Such a moment is more likely to fall in a long pause, so each is weighted by its length.

        Agents that run at once on their recorded pauses start at random within this time.
        """
        pauses = [call.pause_s or 0 for call in self.recordings.calls]
        return sum(pause**2 for pause in pauses) / (sum(pauses) or 1)

    def original(self, task: str) -> str:
        """Returns the id of the task that this one is a copy of, or else its own.

        A prediction keeps what it has worked out for a task under this id, so that copies share it.
        """
        return self._traces[task].id

    @cached_property
    def _shared_task_chars(self) -> int:
        """Returns the length of the start that all different tasks share, or 0 if all are equal.

        Agents on different tasks would share that much in the cache, so a copy may share it with
        its original.
        """
        texts = {_task_text(trace) for trace in self.recordings.traces}
        if len(texts) <= 1:
            return 0
        return len(commonprefix(list(texts)))  # noqa: RUF071

    def check_template(self, tokenizer: Tokenizer, checks: Checklist) -> None:
        """Checks that the chat template takes the recordings. Their own provider needs none."""
        if self.own:
            return
        conversations: list[Trace] = []
        for trace in self.recordings.traces:
            conversations += trace.conversations
        prompts = [trace.messages for trace in conversations if trace.messages]
        for trace in conversations:
            prompts += [request.messages for request in trace.requests if request.messages]
        checks.do("chat template", lambda: check_template_on_recordings(tokenizer, prompts))

    def pretokenize(self, task: str, tokenizer: Tokenizer) -> None:
        """Tokenizes a whole recording as one batch, which the tokenizer spreads over all cores.

        This runs before an attempt's time starts. The tokenizer remembers the work, so the result
        is not needed.
        """
        trace = self._traces[task]
        if trace.messages and not self.own:
            tokenizer.prompt_ids(messages_with_last_reply(trace), trace.tools)

    def work(self, task: str, conversations: Conversations) -> AbstractContextManager[Work]:
        """Sets up one attempt at a task."""
        trace = self._traces[task]
        conversations.shared.compaction = self._compaction
        if trace.copy:
            # A copy must share no more of its original's cache than an agent on another task would.
            shared_start = _start_shared_with_other_tasks(trace, self._shared_task_chars)
            conversations.shared.other_agent = OtherAgent(trace.copy, shared_start)
        return nullcontext(RecordedWork(trace, conversations, self.own, self.at_logged_times))


def _summary_of(recordings: Recordings) -> dict[str, Any]:
    """Returns what the run's record keeps about the logs.

    Its totals are the providers' own counts, in their own tokens, over the calls that have them.
    """
    calls = recordings.calls
    usages = [call.usage for call in calls if call.usage]
    aside_usages = [aside.usage for trace in recordings.traces for aside in trace.asides]

    def total(name: str) -> int | None:
        """Returns the sum of one count, or None if some usage lacks it."""
        counts = [getattr(usage, name) for usage in usages + aside_usages]
        return sum(counts) if counts and None not in counts else None

    return {
        "trajectories": len(recordings.traces),
        "gaps": dict(recordings.gaps),
        "problems": recordings.problems,
        "without_times": sum(map(_lacks_times, recordings.traces)),
        "estimated_prefix_tokens": recordings.estimated_tokens,
        "calls": len(calls),
        "calls_with_usage": len(usages),
        "asides": len(aside_usages),
        "calls_with_estimated_output": sum(usage.output_is_estimated for usage in usages),
        "prompt_tokens": total("prompt_tokens"),
        "cached_tokens": total("cached_tokens"),
        "output_tokens": total("output_tokens"),
    }


def _lacks_times(trace: Trace) -> bool:
    """Tells whether a trace has no logged pause at all, which the report warns of."""
    calls: list[Turn | Request] = [*trace.turns, *trace.requests]
    return all(call.pause_s is None for call in calls)


def _task_of(trace: Trace) -> TaskEntry:
    """Returns the entry by which a run's record lists a recording among its tasks."""
    return TaskEntry(
        id=trace.id,
        repo=trace.repo,
        content=_content_hash(trace),
        project=_project_name(trace),
        agent=trace.agent,
    )


def _project_name(trace: Trace) -> str | None:
    """Returns the name of the folder that the agent worked in, unless that names its owner."""
    path = PureWindowsPath(trace.project or "")  # This class takes both kinds of slash.
    is_home_folder = path.parent.name.lower() in ("home", "users")
    if is_home_folder:
        return None
    return path.name or None


def _content_hash(trace: Trace) -> str:
    """Returns the hash by which stored runs know a recording. Any change stops them resuming."""
    history_lengths = [turn.history for turn in trace.turns]
    # The last turn is there for its reply, which the messages lack.
    content: list[object] = [
        trace.messages,
        history_lengths,
        trace.turns[-1:],
        trace.tools,
        trace.requests,
    ]
    for request in trace.requests:
        if request.hashed or request.reply:
            content.append(request.hashed or request.reply)
    content += [[_content_hash(other), other.parent] for other in trace.others]
    return digest(content)


def _task_text(trace: Trace) -> str:
    """Returns the text of the first user message, which states the task."""
    texts = (message["content"] for message in _messages_of(trace) if message["role"] == "user")
    return next(texts, "")


def _messages_of(trace: Trace) -> list[Message]:
    """Returns a trace's messages, which for a request log are those of its first request."""
    if trace.messages:
        return trace.messages
    if trace.requests:
        return trace.requests[0].messages or []
    return []


def _start_shared_with_other_tasks(trace: Trace, shared_task_chars: int) -> list[Message]:
    """Returns a trace's first prompt, cut off where another task would differ.

    A copy of the recording may share only this much of the cache with its original. The last
    character makes sure that the match ends there.
    """
    messages = _messages_of(trace)
    if not messages:
        return []
    before_task = takewhile(lambda message: message["role"] != "user", messages)
    task_start = _task_text(trace)[:shared_task_chars]
    return [*before_task, {"role": "user", "content": task_start + UNLIKE_ANY_TASK}]
