"""Gives programs a run's figures: `load` reads a folder, and `Results` holds its tables."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from rig.core.errors import BadInput, unknown
from rig.core.files import PRIVATE, write_whole
from rig.record.bundles import folder_of
from rig.record.load import read_merged, shards_in
from rig.record.prices import Prices, listed_prices, load_prices
from rig.record.profile import Profile, load_profile
from rig.record.reader import Record
from rig.record.schema import Call
from rig.record.sharing.redacted_record import RedactedRecord
from rig.report.summary import summarize
from rig.results.document import Summary
from rig.results.quality import is_far_behind
from rig.results.rows import attempt_rows, public
from rig.results.saving import more_calls
from rig.settings.study import Load

if TYPE_CHECKING:
    from pandas import DataFrame

# These columns of a call are made floats, so that an unknown value is NaN and can be subtracted.
NUMERIC_CALL_COLUMNS = (
    "prompt_tokens",
    "cached_tokens",
    "output_tokens",
    "start_s",
    "end_s",
    "first_token_s",
)


class _Evidence(NamedTuple):
    """What a live run or a trial has found about policies, under the names of study settings."""

    extra_calls: dict[str, list[float]]
    """For each policy, the agent's extra calls as a share, and then that share's two bounds."""
    did_worse: list[str]
    as_good: list[str]


class Results:
    """A run's figures. In the frames, one that is unknown is NaN or None, never 0."""

    def __init__(
        self,
        record: Record,
        baseline: str | None = None,
        intervals: str = "jackknife",
        prices: Prices | None = None,
        profile: Profile | None = None,
        folders: Sequence[Path] = (),
    ) -> None:
        """Compute the summary. Prices and a profile that are not given are the run's own.

        A proxy's recording without prices gets its model's list prices. `folders` are where the
        page and the exports read what the record does not hold: messages and power samples.
        """
        manifest = record.manifest
        if not prices and manifest.prices:
            prices = Prices(**manifest.prices)
        if not prices and manifest.proxied:
            prices = listed_prices([manifest.study["model"]])
        if not profile and manifest.profile:
            profile = Profile(**manifest.profile)
        self._record = record
        self._folders = folders
        self._prices = prices
        self._profile = profile
        self.summary: Summary = summarize(record, baseline, intervals, prices, profile)
        """The document that `--json` prints."""

    @property
    def arms(self) -> "DataFrame":
        """The means of each arm, by name."""
        return self._table(self.summary["arms"])

    @property
    def contrasts(self) -> "DataFrame":
        """Each other arm against the baseline, by name."""
        return self._table(self.summary["contrasts"])

    @property
    def attempts(self) -> "DataFrame":
        """The attempts that count, with their totals. `summary["invalid"]` lists the others."""
        return _frame(public(attempt_rows(self._record, self._prices, self._profile)))

    @property
    def calls(self) -> "DataFrame":
        """The calls of those attempts."""
        rows = []
        for attempt in self._record.attempts:
            if attempt.valid:
                for call in self._record.calls.get(attempt.attempt_id, ()):
                    rows.append(vars(call) | attempt.load._asdict())
        frame = _frame(rows).reindex(columns=[*Call.model_fields, *Load._fields])
        frame = frame.astype({name: float for name in NUMERIC_CALL_COLUMNS if name in frame})
        frame["uncached_tokens"] = frame["prompt_tokens"] - frame["cached_tokens"]
        frame["latency_s"] = frame["end_s"] - frame["start_s"]
        return frame

    @property
    def as_evidence(self) -> dict[str, Any]:
        """The settings by which a prediction takes in what this live run or trial has found.

        `--live` adds them to the study's settings. A run that is too small is refused.
        """
        if self.summary["trial"]:
            evidence = _evidence_from_trial(self.summary["trial"])
        else:
            evidence = _evidence_from_run(self.summary, self._record)
        if not evidence.extra_calls and not evidence.did_worse:
            raise BadInput(
                "--live needs a live run or a trial with enough tasks for an interval. "
                "rig report says what this one lacks."
            )
        return evidence._asdict()

    def priced(self, prices: str | Path) -> "Results":
        """Return the same run under another price table.

        Nothing is measured again or written, and these results stay as they are.
        """
        return Results(
            self._record,
            self.summary["baseline"],
            self.summary["intervals"],
            load_prices(prices),
            self._profile,
            self._folders,
        )

    def write_html(self, file: str | Path) -> None:
        """Write the report as one page that needs no network, and holds no key or home path."""
        from rig.report.page.html import page

        clean, shared = self._shared
        Path(file).parent.mkdir(parents=True, exist_ok=True)
        write_whole(Path(file), page(shared.summary, clean), PRIVATE)

    def export(self, folder: str | Path, arms: Sequence[str] = ()) -> None:
        """Write the figures as PNG, SVG and PDF, and the tables as CSV, Markdown and LaTeX.

        `arms` are those that the figures show in colour, and beside a sweep of a setting.
        """
        from rig.report.charts.images import COLOURS
        from rig.report.exports.files import export

        names = [arm["name"] for arm in self.summary["arms"]]
        for name in arms:
            if name not in names:
                raise BadInput(unknown("arm", name, names))
        if len(arms) > len(COLOURS):
            raise BadInput(f"a figure has colours for {len(COLOURS)} arms. Choose fewer.")
        clean, shared = self._shared
        rows = public(attempt_rows(clean.record, shared._prices, shared._profile))
        export(
            Path(folder),
            shared.summary,
            rows,
            clean.record,
            self._folders,
            list(map(clean.name, arms)),
        )

    @cached_property
    def _shared(self) -> tuple[RedactedRecord, "Results"]:
        """The record as it may be shared, and the same figures from that.

        The page and the exports are made from these, since they are sent to others. The figures are
        computed again so that no name or note in them holds a secret.
        """
        clean = RedactedRecord(self._record, self._folders)
        prices = None
        if self._prices:
            prices = Prices(**clean.redactor.labels(self._prices.model_dump()))
        profile = None
        if self._profile:
            profile = Profile(**clean.redactor.labels(self._profile.model_dump()))
        baseline = clean.name(self.summary["baseline"])
        intervals = self.summary["intervals"]
        return clean, Results(clean.record, baseline, intervals, prices, profile, self._folders)

    def _table(self, rows: Sequence[Any]) -> "DataFrame":
        """Return rows of the summary as a frame indexed by name, each labelled with its source."""
        frame = _frame([row | {"source": self.summary["source"]} for row in rows])
        return frame.set_index("name") if len(frame) else frame


def _evidence_from_trial(trial: dict[str, Any]) -> _Evidence:
    """Return what a proxy's trial has found. It grades nothing, so no policy is shown as good."""
    extra_calls = {
        arm["name"]: [arm["more_calls"], *arm["more_calls_ci"]]
        for arm in trial["arms"]
        if arm["more_calls"] is not None
    }
    did_worse = [
        arm["name"]
        for arm in trial["arms"]
        if arm["settled"] == "loses" or arm["not_compared"] == "breaks_off"
    ]
    return _Evidence(extra_calls, did_worse, as_good=[])


def _evidence_from_run(summary: Summary, record: Record) -> _Evidence:
    """Return what a live run has found. A pass counts only if it was against the whole history."""
    policies = {arm["name"]: arm["policy"] for arm in summary["arms"]}
    extra_calls_by_arm = more_calls(attempt_rows(record), summary["baseline"])
    extra_calls = {policies[name]: shares for name, shares in extra_calls_by_arm.items()}
    baseline_is_whole_history = policies[summary["baseline"]] == "eager"
    worse = []
    far_behind = []
    as_good = []
    for contrast in summary["contrasts"]:
        policy = policies[contrast["name"]]
        if contrast["decision"] == "worse":
            worse.append(policy)
        elif is_far_behind(contrast):
            far_behind.append(policy)
        elif contrast["decision"] == "pass" and baseline_is_whole_history:
            as_good.append(policy)
    return _Evidence(extra_calls, worse + far_behind, as_good)


def _frame(rows: list[dict[str, Any]]) -> "DataFrame":
    """Return the rows as a pandas table, for the properties of `Results`."""
    # The command line never needs pandas, and a prediction is quicker without its import.
    import pandas

    return pandas.DataFrame(rows)


def load(
    *folders: str | Path,
    baseline: str | None = None,
    intervals: str = "jackknife",
    prices: str | Path | None = None,
    profile: str | Path | None = None,
) -> Results:
    """Read a run's folder, finished or not, the folders of its shards, or a bundle.

    This is `rig.load`, and what `rig report` prints. It measures nothing and changes no run. A
    bundle is unpacked into a temporary folder, and BadInput is raised if its hashes do not match.
    `prices` and `profile` replace the run's own, and `baseline` is by default the first arm.
    """
    if not folders:
        raise BadInput("name at least one folder.")
    run_folders = [folder_of(Path(folder)) for folder in folders]
    shards = [shard for folder in run_folders for shard in shards_in(folder)]
    price_table = load_prices(prices) if prices else None
    loaded_profile = load_profile(profile) if profile else None
    return Results(read_merged(shards), baseline, intervals, price_table, loaded_profile, shards)
