"""A run's figures, for programs."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from rig.errors import BadInput
from rig.record.merge import read_merged
from rig.record.reader import Record
from rig.record.schema import Call
from rig.stats.prices import Prices, load_prices
from rig.stats.rows import TOKENS, attempt_rows
from rig.stats.summary import summarize

if TYPE_CHECKING:
    from pandas import DataFrame


class Results:
    """A run's figures. In the frames, one that is unknown is NaN or None, never 0."""

    def __init__(
        self,
        record: Record,
        baseline: str | None = None,
        intervals: str = "jackknife",
        prices: Prices | None = None,
    ) -> None:
        stored = record.manifest.prices
        self._record = record
        self._prices = prices or (Prices.model_validate(stored) if stored else None)
        self.summary: dict[str, Any] = summarize(record, baseline, intervals, self._prices)
        """The document that `--json` prints."""

    @property
    def arms(self) -> "DataFrame":
        """The means of each arm, by name."""
        return self._table("arms")

    @property
    def contrasts(self) -> "DataFrame":
        """Each other arm against the baseline, by name."""
        return self._table("contrasts")

    @property
    def attempts(self) -> "DataFrame":
        """The attempts that count, with their totals. `summary["invalid"]` lists the others."""
        return _frame(attempt_rows(self._record, self._prices))

    @property
    def calls(self) -> "DataFrame":
        """The calls of those attempts."""
        valid = (attempt.attempt_id for attempt in self._record.attempts if attempt.valid)
        rows = [vars(call) for key in valid for call in self._record.calls.get(key, ())]
        frame = _frame(rows).reindex(columns=list(Call.model_fields))
        numbers = {*TOKENS, "start_s", "end_s", "first_token_s"} & set(frame.columns)
        frame = frame.astype(dict.fromkeys(numbers, float))
        frame["uncached_tokens"] = frame["prompt_tokens"] - frame["cached_tokens"]
        frame["latency_s"] = frame["end_s"] - frame["start_s"]
        return frame

    def _table(self, key: str) -> "DataFrame":
        frame = _frame([row | {"source": self.summary["source"]} for row in self.summary[key]])
        return frame.set_index("name") if len(frame) else frame


def _frame(rows: list[dict[str, Any]]) -> "DataFrame":
    import pandas  # here, since the command line never needs it and a prediction is quicker without

    return pandas.DataFrame(rows)


def load(
    *folders: str | Path,
    baseline: str | None = None,
    intervals: str = "jackknife",
    prices: str | Path | None = None,
) -> Results:
    """Read a run's folder, finished or not, or the folders of its shards."""
    if not folders:
        raise BadInput("name at least one folder.")
    table = load_prices(prices) if prices else None
    return Results(read_merged([Path(folder) for folder in folders]), baseline, intervals, table)
