"""The work of `rig replay` and `rig predict`: recorded turns, sent again. No command is run."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from rig.engines.base import ContextOverflow
from rig.errors import BadInput
from rig.files import digest
from rig.policies.hindsight import hindsight
from rig.policies.history import History
from rig.record.schema import Preload, Source, TaskEntry
from rig.record.writer import Writer
from rig.runner.checklist import Checklist
from rig.runner.probes import check_template_on_recordings
from rig.runner.workload import Episode
from rig.tokens.tokenizer import Tokenizer
from rig.traces.load import Recordings
from rig.traces.trace import Trace
from rig.turns import Turns


class TraceEpisode:
    tool_s = 0.0
    patch = None

    def __init__(self, trace: Trace, turns: Turns) -> None:
        self._trace = trace
        self._turns = turns
        self.format_errors = 0
        turns.view.preload = trace.preload
        if [link.function for link in turns.view.links] == [hindsight]:
            whole = History(trace.messages, trace.actions, turns, {})
            turns.view.states[0]["recording"] = whole, [turn.history for turn in trace.turns]

    def play(self) -> str:
        trace, actions = self._trace, {}
        waiting = sorted(trace.actions, reverse=True)
        try:
            for request in trace.requests:
                self._turns.as_recorded(request)
            for turn in trace.turns:
                while waiting and waiting[-1] < turn.history:
                    index = waiting.pop()
                    actions[index] = trace.actions[index]
                self._turns.fixed(trace.messages[: turn.history], actions, trace.tools, turn.reply)
                following = trace.messages[turn.history : turn.history + 1]
                self.format_errors += turn.reply is None or following not in ([], [turn.reply])
        except ContextOverflow:
            return "ContextOverflow"
        return "Completed"

    def trajectory(self) -> dict[str, Any]:
        trace = self._trace
        last = [turn.reply for turn in trace.turns[-1:] if turn.reply]
        info = {"tools": trace.tools, "preload": trace.preload}
        form = "mini-swe-agent-1.1"
        return {"trajectory_format": form, "info": info, "messages": trace.messages + last}


class TraceWorkload:
    tools = None

    def __init__(self, recordings: Recordings, source: Source, notes: Sequence[str] = ()) -> None:
        self.recordings = recordings
        self._traces = {trace.id: trace for trace in recordings.traces}
        self.source = source
        self.tasks = [TaskEntry(id=trace.id, repo=trace.repo) for trace in recordings.traces]
        self.details: dict[str, Any] = {"recordings": _reported(recordings)}
        self.notes = [
            *notes,
            *(f"In the recordings: {n} {what}." for what, n in recordings.gaps.items()),
        ]
        self.warnings = [f"Not read in full: {problem}" for problem in recordings.problems]

    def fingerprint(self) -> str:
        """Of the content alone, so that renaming a file changes nothing."""
        return digest(
            sorted(
                digest(
                    [t.messages, [u.history for u in t.turns], t.turns[-1:], t.tools, t.requests]
                )
                for t in self._traces.values()
            )
        )

    def check(self, tasks: Sequence[str], checks: Checklist) -> None:
        pass

    def check_template(self, tokenizer: Tokenizer, checks: Checklist) -> None:
        messages = [
            message
            for trace in self._traces.values()
            for prompt in (trace.messages, *(request.messages or () for request in trace.requests))
            for message in prompt
        ]
        checks.do("chat template", lambda: check_template_on_recordings(tokenizer, messages))

    def take_over(self, folder: Path) -> None:
        pass

    def preloads(
        self, tasks: Sequence[str], writer: Writer, say: Callable[[str], None]
    ) -> dict[str, Preload]:
        raise BadInput("recorded turns cannot be given a preload.")

    def warm(self, task: str, tokenizer: Tokenizer) -> None:
        # The whole recording is one batch, which the tokenizer spreads over all cores.
        trace = self._traces[task]
        last = [turn.reply for turn in trace.turns[-1:] if turn.reply]
        if trace.messages:
            tokenizer.prompt_ids(trace.messages + last, trace.tools)

    def episode(self, task: str, turns: Turns) -> AbstractContextManager[Episode]:
        return nullcontext(TraceEpisode(self._traces[task], turns))

    def settle(self, writer: Writer) -> None:
        pass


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
