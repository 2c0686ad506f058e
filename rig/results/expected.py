"""Expected cost: an attempt's figures on fixed turns, plus what a live agent would redo."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

from rig.record.schema import Manifest
from rig.results.figures import EXPECTED

Fields = dict[str, Any]
PLAIN = ("calls", "cached", "uncached", "output")


class Rate(NamedTuple):
    """How many times the modelled work an agent redoes, and the range among agents.

    The model sees only the needs that show in what an agent types, so real agents redo more.
    scripts/accuracy.py fits the usual rate on six agents' live calls under mask-10.
    """

    usual: float = 2.5
    least: float = 0
    most: float = 5


def add_expected(rows: Sequence[Any], manifest: Manifest) -> None:
    """Give each row its expected figures. Under `_redone` is what a rate of 1 adds to each."""
    arms = defaultdict(list)
    for row in rows:
        row["_redone"] = {key: _known(row, key) * _growth(row, key) for key in EXPECTED}
        row["_redone"]["calls"] = _extra_calls(row)
        arms[row["arm"]].append(row)
    live, rates, others = manifest.live_calls, {}, []
    for name in live.keys() & arms.keys():
        extra = sum(row["_redone"]["calls"] for row in arms[name])
        calls = sum(row["calls"] for row in arms[name])
        rates[name] = Rate(
            *(max(0, share) * (calls / extra if extra else 1) for share in live[name])
        )
        others += [rates[name]] * bool(extra)
        for row in () if extra else arms[name]:  # calls that the model lacks cost a mean one each
            row["_redone"] = {key: _known(row, key) for key in row["_redone"]}
    # The arms that did not run live are taken to be redone as those were.
    usual = Rate(*map(fmean, zip(*others, strict=True)))
    for row in rows:
        row["_rate"] = rate = rates.get(row["arm"], usual)
        row["expected_extra_calls"] = rate.usual * row["_redone"]["calls"]
        for key, expected in EXPECTED.items():
            row[expected] = _known(row, key) + rate.usual * row["_redone"][key]


def _known(row: Fields, key: str) -> float:
    return float("nan") if row.get(key) is None else float(row[key])


def _extra_calls(row: Fields) -> int:
    if counts := row["redo"]:
        return int(counts.get("again_calls", 0) - counts.get("calls", 0))
    return len({fact["used"] for fact in row["lost_facts"]})


def _growth(row: Fields, figure: str) -> float:
    """As a share of the figure. Without the second pass, an extra call costs a mean one."""
    if not (counts := row["redo"]) or not row["prompt_tokens"] > 0:
        return _extra_calls(row) / (row["calls"] or 1)
    calls, cached, uncached, output = (
        counts.get(f"again_{key}", 0) / counts[key] - 1 if counts.get(key) else 0 for key in PLAIN
    )
    # What the real cache lost beyond the edits grows as the hits do.
    by_edits = counts.get("uncached", 0) / (sum(counts.get(key, 0) for key in PLAIN[1:3]) or 1)
    share = min(1, by_edits * row["prompt_tokens"] / (row["uncached_tokens"] or 1))
    uncached = share * uncached + (1 - share) * cached
    if figure == "uncached_tokens":
        return float(uncached)
    if figure == "cost" and row.get("cost"):
        read, written = row["cache_read_cost"], row["input_cost"] - row["cache_read_cost"]
        return float(
            (read * cached + written * uncached + row["output_cost"] * output) / row["cost"]
        )
    if row["model_s"] > 0 and (prefill := row["first_tokens_s"] / row["model_s"]) >= 0:
        return float(prefill * uncached + (1 - prefill) * output)
    return float(calls)
