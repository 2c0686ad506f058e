"""Reads the recordings in files and folders, and joins those that are spread over several files.

Each recording becomes a *trace*. A *gap* is something that a log lacks or that was skipped, and is
counted for the user's notes. An *aside* is a call that was paid for and is in no history. A
*request log* lists whole requests, from any number of users.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from random import Random
from typing import NamedTuple

from rig.core.cores import on_cores
from rig.core.errors import BadInput
from rig.core.messages import Aside, Request
from rig.core.terminal import plain
from rig.logs.copies import count_copies_once, name_calls
from rig.logs.files import Read, read_file, shaped
from rig.logs.gaps import OfCalls
from rig.logs.harbor_jobs import harbors_copies
from rig.logs.missing_prefix import add_stand_in_prefix, missing_prefix_tokens
from rig.logs.overlaps import correct_overlaps
from rig.logs.requests import NO_REPLY, log_of, untangled
from rig.logs.sources import SUFFIXES, Source, find_sources
from rig.logs.trace import Trace, Turn
from rig.logs.zeros import fill_in_zeros, forget_unreported_hits
from rig.wire.providers import own_name
from rig.wire.threads import Prefixes

EVERY_CALL = 10**6  # As a limit on calls, this cuts no recording short.
PARALLEL_FROM_BYTES = 20_000_000  # Files that are larger in all may be read on several cores.
# The group is the repository in a task's id, such as django__django in django__django-11099.
SWE_BENCH_ID = re.compile(r"(?:^|/)([\w.-]+__[\w.-]+)-\d+")
MAX_PATHS_SHOWN = 3
MAX_REASONS_SHOWN = 10
PADDED_DIGITS = 20  # Numbers in names are padded to this width, so that they sort by value.

OVERLAPPING = OfCalls("calls whose input already held the cached tokens, counted once")
RESTARTED = "continuations after a summary, each taken as a trajectory of its own"
ESTIMATED = (
    "trajectories that lack their system prompt or tools, whose size was estimated from the "
    "provider's count for the first call, and filled with stand-in text"
)


@dataclass
class Recordings:
    """All the traces that were loaded, and what the user must be told about them."""

    traces: list[Trace] = field(default_factory=list)
    gaps: Counter[str] = field(default_factory=Counter)
    problems: list[str] = field(default_factory=list)
    """Each names a file that could not be read in full, and the cause."""
    estimated_tokens: list[int] = field(default_factory=list)
    """The size of each system prompt that was filled in."""
    unreported_hits: Counter[str | None] = field(default_factory=Counter)
    """For each model whose logged hits are all zero, and so are taken as unknown, its calls."""
    calls_beyond_cap: int = 0
    """How many logged calls the user's cap on calls has left out."""

    @property
    def calls(self) -> list[Turn | Request]:
        """Returns the turns of all conversations, and then the requests of all request logs."""
        turns = [turn for trace in self.traces for _, turn in trace.calls()]
        return [*turns, *self.requests]

    @property
    def models(self) -> list[str]:
        """Returns the names of the models, beginning with the one that served most tokens.

        The first names the model of a prediction for the logs' own provider.
        """
        weights = Counter[str]()
        for call in self.calls:
            if call.model:
                prompt_tokens = call.usage.prompt_tokens if call.usage else 0
                # The 1 ranks models by their calls where the logs have no counts.
                weights[plain(str(call.model))] += 1 + prompt_tokens
        return [model for model, _ in weights.most_common()]

    @property
    def longest_prompts(self) -> dict[str | None, int]:
        """Returns the tokens of each model's longest prompt, as the provider counted them.

        They are evidence of each model's context window, near which a policy's edits stop.
        """
        longest: dict[str | None, int] = defaultdict(int)
        for call in self.calls:
            if call.usage:
                longest[call.model] = max(longest[call.model], call.usage.prompt_tokens)
        return longest

    @property
    def requests(self) -> list[Request]:
        """Returns the requests of the request logs that have not been untangled."""
        return [request for trace in self.traces for request in trace.requests]

    @property
    def have_only_ids(self) -> bool:
        """Tells whether these are request logs that hold token ids, and no text.

        Such logs need no tokenizer, and show no ends of messages at which a cache's breakpoints
        could stand.
        """
        requests = self.requests
        return bool(requests) and not any(request.messages for request in requests)

    @property
    def name_their_provider(self) -> bool:
        """Tells whether any call shows its provider, by its counts or by the name of its model.

        Only then can a prediction be about the logs' own provider, in the place of a modelled
        server.
        """
        return any(call.usage or own_name(call.model) for call in self.calls)

    def untangle(self) -> None:
        """Replaces each request log with the conversations that it holds.

        A policy edits one growing history, so this must come before one is tried on such a log.
        """
        by_log = {trace.id: untangled(trace) for trace in self.traces if trace.requests}
        all_traces = []
        for trace in self.traces:
            all_traces += by_log.get(trace.id, [trace])
        self.traces = all_traces
        # The conversations count their missing replies anew.
        del self.gaps[NO_REPLY]
        for traces in by_log.values():
            self.gaps["conversations that were told apart in request logs"] += len(traces)
            self.gaps += _gaps_of(traces)


def _gaps_of(traces: Iterable[Trace]) -> Counter[str]:
    return sum((trace.gaps for trace in traces), Counter())


class _Loaded(NamedTuple):
    """A trace, and where it came from."""

    source: Source
    trace: Trace


def load_recordings(
    paths: Sequence[str | Path],
    max_calls: int,
    estimate_prefix: bool = True,
    only_counts: bool = False,
) -> Recordings:
    """Reads all recordings under the paths, each up to `max_calls`, and gives each a unique id.

    With `estimate_prefix`, stand-in text fills a system prompt that the log lacks. With
    `only_counts`, trajectories lose their text as they are read, to save memory.
    """
    recordings = Recordings()
    sources: list[Source] = []
    for path in paths:
        sources += find_sources(Path(path).expanduser(), recordings.gaps)
    loaded = _Reader(recordings, only_counts).read_all(sources)
    loaded = _without_harbors_copies(loaded, recordings.gaps)

    label_counts = Counter[str]()
    orphaned_asides: list[Aside] = []
    agents_logs: list[Trace] = []
    for source, trace in _join_files(loaded, recordings.gaps):
        recordings.gaps.update(trace.gaps)
        if not trace.turns and not trace.requests:
            recordings.gaps["trajectories without a model call, left out"] += 1
            orphaned_asides += trace.all_as_asides()
            continue
        # Adding 0 fixes the gap's place among the notes, which are in order of insertion.
        recordings.gaps[RESTARTED] += 1 if trace.after_summary else 0
        recordings.calls_beyond_cap += trace.keep_first(max_calls)
        if estimate_prefix:
            _fill_prefixes(trace, recordings)
        _name_trace(trace, plain(trace.id or source.name), label_counts)
        recordings.traces.append(trace)
        if not source.attempt_id:  # the rig's own runs store an unknown count as unknown
            agents_logs.append(trace)
    if not recordings.traces:
        raise BadInput(_why_nothing_was_found(paths, recordings))

    # These calls were paid for, so some trace must carry them into the bill.
    recordings.traces[-1].asides += orphaned_asides
    recordings.gaps[OVERLAPPING] += correct_overlaps(recordings.traces)
    recordings.unreported_hits = forget_unreported_hits(agents_logs)
    fill_in_zeros(recordings.traces)
    recordings.gaps = +recordings.gaps  # A unary plus drops the counts of 0.
    return recordings


def _without_harbors_copies(loaded: list[_Loaded], gaps: Counter[str]) -> list[_Loaded]:
    """Leaves out each trajectory that Harbor wrote from an agent's own log, if that was read."""
    with_calls = [source.file for source, trace in loaded if trace.turns or trace.requests]
    copies = harbors_copies(with_calls)
    gaps["Harbor's copies of an agent's own log, left out"] += len(copies)
    return [each for each in loaded if each.source.file not in copies]


def _name_trace(trace: Trace, label: str, label_counts: Counter[str]) -> None:
    """Sets a trace's repository, and its id, which gets a number if the label is already in use.

    It counts the label in `label_counts`. Outside SWE-bench no repository is known, so the label
    stands for one.
    """
    label_counts[label] += 1
    number = label_counts[label]
    trace.id = label if number == 1 else f"{label} ({number})"
    swe_bench_id = SWE_BENCH_ID.search(label)
    trace.repo = swe_bench_id[1] if swe_bench_id else label


def _why_nothing_was_found(paths: Sequence[str | Path], recordings: Recordings) -> str:
    """Returns the error message for paths that hold no model call."""
    where = ", ".join(map(str, paths[:MAX_PATHS_SHOWN]))
    if len(paths) > MAX_PATHS_SHOWN:
        where += ", ..."
    if recordings.problems:
        reasons = recordings.problems
    elif recordings.gaps.total():
        reasons = [f"{count} {gap}" for gap, count in recordings.gaps.items() if count]
    else:
        reasons = [f"No file there ends in {', '.join(SUFFIXES)}."]
    return "\n  ".join([f"found no recorded model call in {where}.", *reasons[:MAX_REASONS_SHOWN]])


class _Reader:
    """Reads each file once, with the continuations and the sub-agents' files that it names."""

    def __init__(self, recordings: Recordings, only_counts: bool) -> None:
        self._recordings = recordings
        self._only_counts = only_counts
        self._queue: list[Source] = []
        self._read_ahead: dict[Path, Read] = {}
        self._results: dict[object, tuple[Source, list[Trace]]] = {}
        """Each source that was read and its traces, by the key from `_identity_of`."""
        self._attached: set[object] = set()
        """The keys of the sub-agents' files that have become part of their parents' traces."""

    def read_all(self, sources: list[Source]) -> list[_Loaded]:
        """Returns the traces of all sources, with each sub-agent inside its parent's trace."""
        self._queue = sources
        if self._only_counts:
            self._read_ahead_if_large([source for source in sources if not source.read])
        for source in self._queue:  # The queue grows as files name their continuations.
            self._traces_of(source)
        loaded = []
        for identity, (source, traces) in self._results.items():
            if identity not in self._attached:
                loaded += [_Loaded(source, trace) for trace in traces]
        return loaded

    def _read_ahead_if_large(self, files: list[Source]) -> None:
        """Reads plain files on all cores, if there is enough to read."""
        if sum(source.file.stat().st_size for source in files) <= PARALLEL_FROM_BYTES:
            return
        Random(0).shuffle(files)  # This spreads the large files over the cores.
        results = on_cores(lambda share: list(map(self._read_source, share)), files)
        self._read_ahead = dict(zip((source.file for source in files), results, strict=True))

    def _traces_of(self, source: Source) -> list[Trace]:
        """Returns a source's traces with their sub-agents, and reads it only the first time."""
        identity = _identity_of(source)
        if identity in self._results:
            _, traces = self._results[identity]
            return traces
        # It has no traces until it is complete, so that files which name each other cannot loop.
        self._results[identity] = (source, [])
        read = self._read_ahead.pop(source.file, None) or self._read_source(source)
        self._recordings.problems += read.problems
        self._recordings.gaps.update(read.gaps)
        folder = source.file.parent
        self._queue += [Source(folder / name, name) for name in read.continued_in]
        for trace in read.traces:
            self._attach_named_sub_agents(trace, folder)
        self._attach_unnamed_sub_agents(read.traces, folder / source.file.stem)
        self._results[identity] = (source, read.traces)
        return read.traces

    def _read_source(self, source: Source) -> Read:
        """Reads one source. Bad input becomes a problem, so that it does not stop the others."""
        try:
            if source.read:
                with shaped(source.file, None):
                    read = Read(list(source.read()), problems=[], gaps=Counter(), continued_in=[])
            else:
                read = read_file(source.file)
            if not source.attempt_id:  # A run's repeats of a task may be alike, and are no copies.
                name_calls(read.traces)
            return read._replace(traces=list(map(self._without_unneeded_text, read.traces)))
        except BadInput as error:
            problem = str(error)
        except MemoryError:
            problem = f"{source.file} needs more memory than this process may have."
        return Read([], problems=[plain(problem)], gaps=Counter(), continued_in=[])

    def _without_unneeded_text(self, trace: Trace) -> Trace:
        """Drops a trace's text if only counts are wanted, unless `_find_snapshots` needs it."""
        if self._only_counts and not trace.may_be_snapshot:
            trace.drop_text()
        return trace

    def _attach_named_sub_agents(self, trace: Trace, folder: Path) -> None:
        """Attaches each sub-agent that a log names, from its file or else from the log's quotes."""
        for after, places in trace.refers:
            # A log must not lead up out of its folder.
            inside = [place for place in places if ".." not in place and not place.startswith("/")]
            candidates = (folder / place for place in inside)
            file = next((candidate for candidate in candidates if candidate.is_file()), None)
            if file:
                self._attach_file(trace, file, after)
            elif places and places[0] in trace.quoted:
                trace.attach(trace.quoted[places[0]], after)
            else:
                trace.gaps[OfCalls("sub-agents whose files are not there, not counted")] += 1

    def _attach_unnamed_sub_agents(self, traces: list[Trace], session_folder: Path) -> None:
        """Attaches the other sub-agents in a session's folder, behind the session's last call.

        A workflow's sub-agents lie there, and no line names them.
        """
        with_calls = [trace for trace in traces if trace.turns]
        if not with_calls:
            return
        last = with_calls[-1]
        for file in sorted(session_folder.glob("subagents/**/agent-*.jsonl")):
            self._attach_file(last, file, len(last.turns))

    def _attach_file(self, parent: Trace, file: Path, after: int) -> None:
        """Attaches the traces in a sub-agent's file, unless some parent has them already."""
        source = Source(file, file.name)
        identity = _identity_of(source)
        if identity in self._attached:
            return
        for child in self._traces_of(source):
            self._attached.add(identity)
            parent.attach(child, after)


def _identity_of(source: Source) -> tuple[Path, str | None]:
    """Returns a key that is the same by whichever path a source was reached."""
    return source.file.resolve(), source.attempt_id


def _join_files(loaded: list[_Loaded], gaps: Counter[str]) -> list[_Loaded]:
    """Removes what several files repeat, and joins a folder of single requests into one log."""
    traces = [trace for _, trace in loaded]
    # This holds the id() of each trace to leave out, since traces cannot be hashed.
    superseded = _find_snapshots([trace for trace in traces if trace.may_be_snapshot])
    gaps["copies of a conversation as it was a call earlier, left out"] += len(superseded)
    count_copies_once(traces, gaps)
    joined_logs = []
    for folder, files in _single_requests_by_folder(loaded).items():
        if len(files) > 1:
            joined_logs.append(_Loaded(Source(folder, folder.name), _as_one_log(files)))
            superseded |= {id(trace) for _, trace in files}
    return [item for item in loaded if id(item.trace) not in superseded] + joined_logs


def _single_requests_by_folder(loaded: list[_Loaded]) -> dict[Path, list[_Loaded]]:
    """Groups the plain files that hold one request each by their folder.

    A file without text that the user has named stays a log of its own.
    """
    by_folder: dict[Path, list[_Loaded]] = defaultdict(list)
    for item in loaded:
        source, trace = item
        is_single_request = len(trace.requests) == 1 and not source.read
        if is_single_request and (trace.requests[0].messages or not source.named):
            by_folder[source.file.resolve().parent].append(item)
    return by_folder


def _as_one_log(files: list[_Loaded]) -> Trace:
    """Joins files of one request each, in the order of their names if they have no times."""
    in_order = sorted(files, key=lambda item: _natural_sort_key(item.source.name))
    traces = [trace for _, trace in in_order]
    requests = [trace.requests[0] for trace in traces]
    asides = [aside for trace in traces for aside in trace.asides]
    return log_of(requests, _gaps_of(traces), asides)


def _natural_sort_key(name: str) -> str:
    """Returns a key by which "call-2" comes before "call-10"."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(PADDED_DIGITS), name)


def _find_snapshots(traces: list[Trace]) -> set[int]:
    """Returns the id() of each trace that is only an earlier state of another.

    Some agents save a conversation again after each call. Such a chain begins with a trace of one
    call, and each further trace extends the one before it by exactly one call.
    """
    snapshots: set[int] = set()
    if len(traces) <= 1:
        return snapshots
    in_chains: dict[bytes, Trace] = {}  # The key is a hash of all of a trace's messages.
    for trace in sorted(traces, key=lambda trace: len(trace.messages)):
        prefix_keys = Prefixes(trace.messages, None).first
        longest_first = reversed(prefix_keys[:-1])
        previous = next((in_chains[key] for key in longest_first if key in in_chains), None)
        if previous and len(previous.turns) + 1 == len(trace.turns):
            snapshots.add(id(previous))
            in_chains[prefix_keys[-1]] = trace
        elif len(trace.turns) <= 1:
            in_chains[prefix_keys[-1]] = trace
    return snapshots


def _fill_prefixes(trace: Trace, recordings: Recordings) -> None:
    """Fills in the system prompt of each conversation that lacks one, and notes that it did.

    Some agents log neither it nor their tools, which can be most of a prompt. Without them, a
    policy's saving in percent would be far too high.
    """
    for conversation in trace.conversations:
        missing_tokens = missing_prefix_tokens(conversation)
        if missing_tokens:
            add_stand_in_prefix(conversation, missing_tokens)
            recordings.gaps[ESTIMATED] += 1
            recordings.estimated_tokens.append(missing_tokens)
