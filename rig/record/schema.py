"""Defines the files of a run folder. docs/reports.md describes them.

An arm is a policy with its settings, and an attempt is one run of a task under an arm. A block is
a group of attempts that are measured together. The fast design has two halves: many attempts run
at once, and then their calls are replayed under the meters.

A release may add fields, with defaults. Any other change needs a new VERSION and a migration.
"""

from typing import Any, ClassVar, Literal

from pydantic import AliasChoices, BaseModel, Field, model_validator

from rig.core.messages import MAIN, NO_OPTIONS, Options
from rig.core.notes import Note
from rig.core.servers import Server
from rig.record.kind import RunKind, Source, kind_of
from rig.record.stored_notes import from_sentences
from rig.settings.study import OWN_AGENT, Load, ProtocolSettings

VERSION = 3
# The kinds of folder. This one has a file for each trajectory.
FORMAT = 1
PACKED_FORMAT = 2  # the same, with views.jsonl in the place of trajectories/
# A proxy's: calls.jsonl and requests.jsonl, from which the attempts are worked out. In format 3,
# no request refers to an earlier one.
PROXY_FORMAT = 4
MANIFEST = "manifest.json"

EditKind = Literal["masking", "dropping", "summarizing"]
ALONE = Load()
CRASHED = "PolicyFailed"
"""The status of an attempt whose policy raised an exception, or returned what cannot be sent."""
CUT_SHORT = ("ContextOverflow", "TimeExceeded", CRASHED)
"""With fixed turns, an attempt that ends so lacks calls that the other arms made."""
UNCACHED = "-uncached"
"""Ends the fingerprint of an arm without prefix caching. The rest is what it has with caching."""
BUSY_CPU = "other programs kept the rig or the engine waiting for the processor"
AGENT_CRASHED = "the agent crashed in mid-task; its trajectory has its last lines, as last_output"
NO_PATCH = "git could not tell what the agent had changed, so its patch is empty"
HUNG = "the policy itself ran past agent.max_seconds, and the attempt was ended"
POLICY_FAILED = "the policy failed, and the request passed unedited"
FELL_BACK = "the policy failed, and its last good edit was sent with the new turns"
DROPPED_PROTECTED_TEXT = (
    "the policy left out what the user said or a tool that was loaded, which must stay "
    "(see docs/policies.md)"
)
NO_SUMMARY = "the model's answer was no whole summary, so the history stayed as it was"
NEAR_WINDOW = (
    "the history had come near the model's window, and passed unedited so that the agent compacts"
)
PAST_WINDOW = "the server refused the unedited history, so the session needs the proxy to go on"
POLICY_BEHIND = "the policy had not caught up with a long history, and the request passed unedited"
EDIT_REFUSED = "the server refused an edited request as invalid, and the agent's own was sent"
SIDE = "side"
"""Begins the name of a request that an agent made beside its conversation, as for a title."""
COMPACTED = "compacted"
"""Begins the name of a history that an agent in a study made from a summary of an earlier one."""
TEMPLATE_FILE = "inputs/chat_template.jinja"


def tests_broke_off(reason: str) -> bool:
    """Return whether a grade's reason is one that graders give when tests had no outcome.

    Such a patch counts as not resolved and may yet be right, so the report warns of it.
    """
    return reason.startswith("tests ") and reason != "tests fail"


def policy_file(fingerprint: str, link: int, module: str = "") -> str:
    """Return where a run keeps the source of the policy at position `link` in an arm's chain.

    With `module`, return where it keeps that module, one of the policy's own that it imports.
    """
    stem = f"policies/{fingerprint}.{link}"
    return f"{stem}/{module}" if module else f"{stem}.py"


class Line(BaseModel):
    """One line of the JSON Lines file named `file`."""

    file: ClassVar[str]
    rare: ClassVar[tuple[str, ...]] = ()
    """The fields that a line has only if they differ from their defaults."""


class Call(Line):
    file = "calls.jsonl"
    rare = (
        "written_tokens",
        "long_written_tokens",
        "conversation",
        "parent",
        "mark",
        "model",
        "logged_s",
        "shared",
        "prefill_s",
    )
    attempt_id: str | None
    block: str | None
    arm: str | None
    task: str | None
    call: int
    kind: Literal["agent", "policy", "setup", "aside"]
    """An aside is a call that a log's provider billed, and that is in no history."""
    source: Source
    start_s: float | None
    end_s: float | None
    prompt_tokens: int | None
    cached_tokens: int | None
    output_tokens: int | None
    first_token_s: float | None = None
    finish_reason: str | None = None
    error: str | None = None
    written_tokens: int | None = None
    """With a hosted cache: those of the uncached tokens that it stored."""
    long_written_tokens: int | None = None
    """The written tokens that it stored for its longer lifetime."""
    conversation: str = MAIN
    parent: str | None = None
    """The conversation of the same attempt that started this call's."""
    mark: str | None = None
    model: str | None = None
    """The model that answered. It is set for a provider's calls, which may go to several."""
    logged_s: float | None = None
    """In a prediction: when the logged call was made, which may decide its price."""
    shared: bool = False
    """Whether another arm made this very call, and it was not sent again."""
    prefill_s: float | None = None
    """Behind the proxy: how long the uncached tokens took, where the server tells that."""


class OwnBreak(BaseModel):
    call: int
    cause: str
    tokens: int


class Attempt(Line):
    file = "attempts.jsonl"
    rare = (
        "blocks",
        "cold_hits",
        "miss_pattern",
        "recomputed_tokens",
        "offloaded_tokens",
        "fidelity",
        "lost_thinking_tokens",
        "hides",
        "redo",
        "edit",
        "crowded_s",
        "off_model_s",
        "failure",
        "failed_version",
        "own_breaks",
    )
    attempt_id: str
    block: str
    arm: str
    task: str
    repeat: int
    rho: float = 1
    concurrency: int = 1
    blocks: int | None = None
    source: Source
    status: str
    valid: bool
    invalid_reason: str | None = None
    failure: str | None = None
    """What its policy crashed with."""
    failed_version: str | None = None
    """The arm's fingerprint at that crash. Once the policy is mended, the crash does not count."""
    together: int = 1
    """How many lines were committed as one. Fewer in the file mean that none of them counts."""
    flags: list[str] = []
    calls: int
    format_errors: int | None = 0
    """None for another agent, which does not tell the rig what it could not parse."""
    changed_prompts: int = 0
    start_s: float | None
    end_s: float | None
    tool_s: float | None
    crowded_s: tuple[float, float] | None = None
    """In the first half of the fast design: its task's start and end."""
    off_model_s: float | None = None
    """In that half: its time outside calls, as for commands and the policy, less any waits."""
    energy_j: float | None = None
    net_energy_j: float | None = None
    counter_j: float | None = None
    sampled_j: float | None = None
    kv_occupancy_s: float | None = None
    preemptions: int | None = None
    recomputed_tokens: float | None = None
    offloaded_tokens: float | None = None
    """Predicted: its share of what its block computed again, and hit in the offload tier."""
    preload: str | None = None
    preload_s: float = 0
    history_tokens: int | None = None
    """The tokens of the last call's prompt, had no policy changed it."""
    hits_when_alone: int | None = None
    cold_hits: list[int] | None = None
    """Under load: what each call would hit alone, in a cache that starts cold and loses nothing."""
    missed_hits: int | None = None
    """The tokens that the model of the cache expected to hit, and the engine prefilled."""
    miss_pattern: Literal["stuck", "emptied", "partial"] | None = None
    own_breaks: list[OwnBreak] | None = None
    """Where a live agent lost hits by its own doing, and not by its policy's or the cache's."""
    reference_s: float | None = None
    """The time of the reference request, just before the attempt."""
    saved_files: int = 0
    repeated_commands: int | None = None
    refetches: int | None = None
    used_facts: int | None = None
    lost_facts: list[dict[str, Any]] = []
    fidelity: dict[str, int] | None = None
    """The corrections and the reasons for edits in fixed turns, and how many of each were kept."""
    hides: bool | None = None
    """Whether the policy kept any line of the history from the model."""
    redo: dict[str, int] | None = None
    """Plain counts of its calls and tokens, and under `again_` those with the work redone."""
    edit: EditKind | None = None
    """The most that its policy did to old turns."""
    lost_thinking_tokens: int | None = None
    """The thinking that its edits made invalid, where the model binds thinking to the history."""
    patch: str | None = None
    trajectory: str | None = None

    @property
    def load(self) -> Load:
        """Return the load that it ran under.

        A study may sweep several, and compares arms within each.
        """
        return Load(self.rho, self.concurrency, self.blocks)

    @property
    def key(self) -> tuple[str, str, int, Load]:
        """Return what identifies the measurement. A record has one valid attempt for each key."""
        return self.arm, self.task, self.repeat, self.load

    @property
    def shared_its_cache(self) -> bool:
        """Return whether an earlier release's fast design made it, with one salt for all arms.

        Its hits may then have come from another arm's calls, so not all of its figures hold for an
        attempt that runs alone.
        """
        return self.crowded_s is not None and self.off_model_s is None


class Replay(Attempt):
    """In the second half of the fast design: an attempt's calls, sent again under the meters."""

    file = "replays.jsonl"


class Block(Line):
    file = "blocks.jsonl"
    rare = ("task",)
    block: str
    start: str
    arm: str
    start_s: float
    ready_s: float
    repeat: int
    shard: int
    rho: float = 1
    concurrency: int = 1
    blocks: int | None = None
    reset: bool
    idle_w: float | None
    cool_down_s: float | None = None
    task: str | None = None
    """In the first half of the fast design, a block is all the arms' attempts at this task."""


class Wait(Line):
    """A pause after a fault."""

    file = "waits.jsonl"

    start_s: float
    seconds: float
    reason: str


class Burst(Line):
    """Requests that a calibration sent at once, and what they took together."""

    file = "bursts.jsonl"

    requests: int
    terms: dict[str, float]
    """The work in the engine's steps, by the model of its scheduler."""
    seconds: float
    net_energy_j: float | None


class Grade(Line):
    """The verdict on one patch or answer for one task, whichever attempts wrote it."""

    file = "grades.jsonl"
    rare = ("score", "targets")
    task: str
    patch: str
    resolved: bool | None
    """None for localization, which has a score instead."""
    score: float | None = None
    """Recall@5 of `targets`, from 0 to 1."""
    targets: list[str] | None = None
    reason: str
    failed_tests: list[str] = []
    seconds: float


class Preload(Line):
    """The code that a task's preloaded arms start with, and what finding it cost."""

    file = "preloads.jsonl"
    task: str
    text: str
    sha256: str
    blocks: list[str] = []
    """The names of those in the text, the nearest first."""
    recall: float | None = None
    """For localization: the score that these names would get as an answer."""
    indexed_blocks: int
    encoded_blocks: int
    """The blocks of code that were not in the cache."""
    unparsed_files: int
    build_s: float
    query_s: float
    query_net_j: float | None


class PackedViews(Line):
    """An attempt's trajectory, less the messages that earlier lines of its task already hold."""

    file = "views.jsonl"

    attempt_id: str
    task: str
    known_items: int
    """How many messages of the task's earlier lines it builds on."""
    data: str
    """JSON, compressed with zlib, in base64."""


Keys = list[str | tuple[int, int]]
"""Each is a key, or the start and the length of a run of another line's keys."""


class RequestText(Line):
    """What the proxy saw of one call. Messages and tools go by keys, each with its text once."""

    file = "requests.jsonl"
    rare = ("options", "miss_reason", "server")

    attempt_id: str
    call: int
    model: str
    edited: bool = False
    flags: list[str] = []
    salt: str = ""
    texts: dict[str, str] = {}
    """As JSON, by key: those that no recent line has held."""
    sent: Keys | None = None
    received: Keys | None = None
    """The tools and then the messages: as sent on, and, if the policy changed them, as received."""
    base: int | None = None
    """The attempt's earlier call from whose keys, `sent` and then `received`, runs are copied."""
    reply: str | None = None
    options: Options = NO_OPTIONS
    miss_reason: str | None = None
    server: Server | None = None
    """What the server had told of itself by the call's end."""


class TrialCall(Line):
    """What a trial needs to know of a call, beside its counts."""

    file = "trial.jsonl"

    attempt_id: str = ""
    call: int = 0
    family: str
    """A conversation with its sub-agents. They all have one policy."""
    acts: bool
    """Whether any policy of the trial would have changed one of the family's requests by now."""
    received: int = 0
    sent: int = 0
    """The rough tokens of the agent's request, and of that which was sent on."""
    expiry_s: float | None = None
    """The lifetime of its cache, where that has one."""
    has_tools: bool = False
    repeats: int = 0
    """The reply's tool calls that the agent had made before."""
    flags: list[str] = []


class Unrecorded(Line):
    """How many of a proxy's calls could not be written. Its room is taken before the disk fills."""

    file = "unrecorded.jsonl"

    calls: int = 0


class Remembered(Line):
    """What a proxy's policy was told or answered, so that it decides the same after a restart."""

    file = "remembered.jsonl"

    key: str
    value: Any


class KvSample(Line):
    file = "kv.jsonl"
    time_s: float
    usage: float


class PowerSample(Line):
    file = "power.jsonl"
    time_s: float
    gpu: str
    power_w: float | None
    counter_j: float | None


class Start(Line):
    """The set-up that one invocation of the rig found."""

    file = "starts.jsonl"
    start: str
    start_s: float
    conditions: dict[str, Any]
    """What must stay the same for two measurements to share a table."""
    details: dict[str, Any] = {}
    caveats: list[Note] = []
    """What a reader of the figures must be told about this set-up."""

    @model_validator(mode="before")
    @classmethod
    def _with_typed_notes(cls, stored: Any) -> Any:
        """Turn the sentences that earlier releases stored into `caveats`."""
        if not isinstance(stored, dict) or "caveats" in stored:
            return stored
        notes = stored.get("notes") or ()
        warnings = stored.get("warnings") or ()
        return stored | {"caveats": from_sentences(notes, warnings)}


class ArmEntry(BaseModel):
    name: str
    agent: str = OWN_AGENT
    agent_settings: dict[str, Any] = {}
    agent_version: str | None = None
    """For an agent that Harbor ran: the pinned versions of the agent, of Node and of Harbor."""
    policy: str
    settings: dict[str, Any]
    fingerprint: str
    edits: bool
    """Whether the policy is meant to change prompts."""
    versions: dict[str, int] = {}
    """The version of each built-in policy in it. An older folder has none."""
    added_later: bool = False
    sources: str | None = None
    """The fingerprint under which its files were stored, if a migration has given it another."""

    @property
    def uncached(self) -> bool:
        """Return whether the arm turns off the engine's prefix caching.

        Such an arm shows what caching saves, and its lack of hits is no loss to be explained.
        """
        return self.fingerprint.endswith(UNCACHED)


class TaskEntry(BaseModel):
    id: str
    repo: str
    content: str | None = None
    """A hash of a recording, by which it is known under any file name."""
    copy_of: str | None = None
    project: str | None = None
    """The name of the folder that a log's agent worked in."""
    agent: str | None = None
    """The program that wrote the log, where the rig knows its settings."""


class Manifest(BaseModel):
    format: int = FORMAT
    version: int = Field(default=1, validation_alias=AliasChoices("version", "defaults"))
    name: str
    source: Source
    study: dict[str, Any]
    fingerprint: str
    fingerprinted: dict[str, Any]
    arms: list[ArmEntry]
    tasks: list[TaskEntry]
    repeats: int = 1
    shards: int = 1
    loads: list[Load] = [ALONE]
    """The table shows the first."""
    profile: dict[str, Any] | None = None
    estimate: dict[str, Any] | None = None
    """The profile of another card and model, for which the report estimates the same calls."""
    prices: dict[str, Any] | None = None
    setup: Start | None = None

    @property
    def proxied(self) -> bool:
        """Return whether the run is a proxy's recording.

        Such a folder stores only calls, so its attempts must be worked out as it is read.
        """
        return self.format > PACKED_FORMAT

    @property
    def own_provider(self) -> bool:
        """Return whether the run is a prediction from what the logs' own provider counted."""
        return bool(self.study.get("engine", {}).get("own_provider"))

    @property
    def kind(self) -> RunKind:
        """Return the kind of run, which says what its figures can show."""
        return kind_of(self.source, self.own_provider, self.proxied)

    @property
    def priced_model(self) -> str | None:
        """Return the one model that a price table applies to, or None if it applies to all.

        A proxy's agent may call several models, and the main one's rates would be wrong for the
        rest.
        """
        return self.study["model"] if self.proxied else None

    @property
    def is_fast(self) -> bool:
        """Return whether the study has the fast design.

        Its attempts then take their seconds and joules from their replays, and its arms face a
        quality gate.
        """
        return bool(self.study.get("protocol", {}).get("design") == "fast")

    @property
    def at_logged_times(self) -> bool:
        """Return whether the run is a prediction that sent requests at their logged times.

        Its calls may then overlap, even at a concurrency of 1.
        """
        return bool(self.study.get("protocol", {}).get("at_logged_times"))

    @property
    def is_trial(self) -> bool:
        """Return whether the run is a proxy's recording that compares several policies.

        Its arms have different conversations, so the report cannot compare them in pairs.
        """
        return self.proxied and len(self.arms) > 1

    @property
    def live_calls(self) -> dict[str, list[float]]:
        """Return the share of extra calls, with bounds, of each arm that ran live elsewhere.

        Fixed turns cannot show the extra calls that a policy causes, so the expected cost goes by
        these.
        """
        by_policy = self.study.get("extra_calls", {})
        return {arm.name: by_policy[arm.policy] for arm in self.arms if arm.policy in by_policy}

    @property
    def protocol(self) -> ProtocolSettings:
        """Return the protocol, with only the settings that the report needs."""
        stored = self.study.get("protocol", {})
        keys = "design", "gate_points", "seed", "stop_early"
        return ProtocolSettings(**{key: stored.get(key) for key in keys})
