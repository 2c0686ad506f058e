"""The work of `rig replay` and `rig predict`: recorded turns, sent again. No command is run."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from rig.core.checklist import Checklist
from rig.core.errors import BadInput
from rig.core.ids import digest
from rig.engines.base import ContextOverflow
from rig.policies.guard import OutOfTime
from rig.policies.view import Recording
from rig.record.schema import Source, TaskEntry
from rig.tokens.template_checks import check_template_on_recordings
from rig.tokens.tokenizer import Tokenizer
from rig.workloads.base import Converse, Episode, Workload
from rig.workloads.traces.load import Recordings
from rig.workloads.traces.trace import Trace


class TraceEpisode:
    tool_s = 0.0
    patch = None

    def __init__(self, trace: Trace, converse: Converse) -> None:
        self._trace = trace
        self.format_errors = 0
        whole = Recording(trace.messages, trace.actions, [turn.history for turn in trace.turns])
        self.conversation = converse(preload=trace.preload, recording=whole)

    def play(self) -> str:
        trace, actions = self._trace, {}
        waiting = sorted(trace.actions, reverse=True)
        try:
            for request in trace.requests:
                self.conversation.as_recorded(request)
            for turn in trace.turns:
                while waiting and waiting[-1] < turn.history:
                    index = waiting.pop()
                    actions[index] = trace.actions[index]
                self.conversation.fixed(
                    trace.messages[: turn.history], actions, trace.tools, turn.reply
                )
                following = trace.messages[turn.history : turn.history + 1]
                self.format_errors += turn.reply is None or following not in ([], [turn.reply])
        except ContextOverflow:
            return "ContextOverflow"
        except OutOfTime:
            return "TimeExceeded"
        return "Completed"

    def trajectory(self) -> dict[str, Any]:
        trace = self._trace
        last = [turn.reply for turn in trace.turns[-1:] if turn.reply]
        info = {"tools": trace.tools, "preload": trace.preload}
        form = "mini-swe-agent-1.1"
        messages = trace.messages + last
        for i, action in trace.actions.items():
            if messages[i]["role"] == "user":  # nothing else may show that it is an observation
                extra = {"command": action.command, "returncode": action.exit_status}
                messages[i] = messages[i] | {"extra": extra | {"raw_output": action.output}}
        return {"trajectory_format": form, "info": info, "messages": messages}


class TraceWorkload(Workload):
    def __init__(self, recordings: Recordings, source: Source, notes: Sequence[str] = ()) -> None:
        self.recordings = recordings
        self._traces = {trace.id: trace for trace in recordings.traces}
        self.source = source
        self.tasks = [
            TaskEntry(id=t.id, repo=t.repo, content=_content(t)) for t in recordings.traces
        ]
        self.details: dict[str, Any] = {"recordings": _reported(recordings)}
        self.notes = [
            *notes,
            *(f"In the recordings: {n} {what}." for what, n in recordings.gaps.items()),
        ]
        self.warnings = [f"Not read in full: {problem}" for problem in recordings.problems]

    def fingerprint(self) -> str:
        """Of the content alone, so that renaming a file changes nothing."""
        return digest(sorted(str(task.content) for task in self.tasks))

    def keep_names(self, stored: Sequence[TaskEntry]) -> None:
        """A recording is known by its content. The first release stored names only."""
        if not all(task.content for task in stored):
            names = {task.id for task in stored}
            if names != self._traces.keys() or any(f"{name} (2)" in names for name in names):
                raise BadInput(
                    "the folder knows its recordings by name alone, and these have other names or "
                    "share one. Give them their old names, or choose another folder with --out."
                )
            return
        by_content = defaultdict(list)
        for task in self.tasks:
            by_content[task.content].append(self._traces[task.id])
        self._traces = {task.id: by_content[task.content].pop(0) for task in stored}
        self.tasks = list(stored)

    def check_template(self, tokenizer: Tokenizer, checks: Checklist) -> None:
        messages = [
            message
            for trace in self._traces.values()
            for prompt in (trace.messages, *(request.messages or () for request in trace.requests))
            for message in prompt
        ]
        checks.do("chat template", lambda: check_template_on_recordings(tokenizer, messages))

    def pretokenize(self, task: str, tokenizer: Tokenizer) -> None:
        # The whole recording is one batch, which the tokenizer spreads over all cores.
        trace = self._traces[task]
        last = [turn.reply for turn in trace.turns[-1:] if turn.reply]
        if trace.messages:
            tokenizer.prompt_ids(trace.messages + last, trace.tools)

    def episode(self, task: str, converse: Converse) -> AbstractContextManager[Episode]:
        return nullcontext(TraceEpisode(self._traces[task], converse))


def _reported(recordings: Recordings) -> dict[str, Any]:
    """The providers' own counts, in their own tokens, over the calls that have them."""
    usages = [turn.usage for trace in recordings.traces for turn in trace.turns if turn.usage]

    def total(name: str) -> int | None:
        counts = [getattr(usage, name) for usage in usages]
        return sum(counts) if counts and None not in counts else None

    return {
        "trajectories": len(recordings.traces),
        "gaps": dict(recordings.gaps),
        "problems": recordings.problems,
        "calls_with_usage": len(usages),
        **{name: total(name) for name in ("prompt_tokens", "cached_tokens", "output_tokens")},
    }


def _content(trace: Trace) -> str:
    lengths = [turn.history for turn in trace.turns]
    return digest([trace.messages, lengths, trace.turns[-1:], trace.tools, trace.requests])
