"""A run's figures, for programs."""

from pathlib import Path
from typing import Any

import pandas as pd

from rig.errors import BadInput
from rig.record.merge import read_merged
from rig.record.reader import Record
from rig.stats.frames import attempt_frame, call_frame
from rig.stats.summary import summarize


class Results:
    """What `load` and `run` return. In the frames, an unknown figure is NaN or None, never 0."""

    def __init__(
        self, record: Record, baseline: str | None = None, intervals: str = "jackknife"
    ) -> None:
        self._record = record
        self.summary: dict[str, Any] = summarize(record, baseline, intervals)
        """The document that `--json` prints."""

    @property
    def arms(self) -> pd.DataFrame:
        """The means of each arm, by name."""
        return self._table("arms")

    @property
    def contrasts(self) -> pd.DataFrame:
        """Each other arm against the baseline, by name."""
        return self._table("contrasts")

    @property
    def attempts(self) -> pd.DataFrame:
        """The attempts that count, with their totals. `summary["invalid"]` lists the others."""
        frame = attempt_frame(self._record)
        return frame[frame["valid"]].reset_index(drop=True)

    @property
    def calls(self) -> pd.DataFrame:
        """The calls of those attempts."""
        return call_frame(self._record)

    def _table(self, key: str) -> pd.DataFrame:
        rows = {row["name"]: row | {"source": self.summary["source"]} for row in self.summary[key]}
        frame = pd.DataFrame.from_dict(rows, orient="index")
        return frame.drop(columns="name", errors="ignore").rename_axis("name")


def load(
    *folders: str | Path, baseline: str | None = None, intervals: str = "jackknife"
) -> Results:
    """Read a run's folder, finished or not, or the folders of its shards."""
    if not folders:
        raise BadInput("name at least one folder.")
    return Results(read_merged([Path(folder) for folder in folders]), baseline, intervals)
