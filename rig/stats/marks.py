"""What the calls cost that a policy has labelled with `history.mark`."""

from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean

from rig.record.reader import Record
from rig.record.schema import Call
from rig.stats.document import Figures
from rig.stats.rows import Row


def marked_calls(record: Record, rows: list[Row], baseline: list[Row]) -> list[Figures]:
    """Each with its uncached tokens and, where the turns are fixed, the baseline's at that turn."""

    def turns(row: Row | None) -> list[Call]:
        calls = record.calls.get(row["attempt_id"], []) if row else []
        return [call for call in calls if call.kind == "agent"]

    found, paired = [], {(row["task"], row["repeat"]): row for row in baseline}
    for row in rows:
        ours, theirs = turns(row), turns(paired.get((row["task"], row["repeat"])))
        same_turns = row["source"] != "measured" and len(ours) == len(theirs)
        found += [
            {"task": row["task"], "call": call.call, "mark": call.mark}
            | {"uncached_tokens": _uncached(call)}
            | {"baseline_uncached_tokens": _uncached(theirs[i]) if same_turns else None}
            for i, call in enumerate(ours)
            if call.mark and not call.error
        ]
    return found


def _uncached(call: Call) -> int:
    return (call.prompt_tokens or 0) - (call.cached_tokens or 0)


def about_marks(arm: Figures) -> Iterator[str]:
    by_label = defaultdict(list)
    for each in arm["marks"]:
        by_label[each["mark"]].append(each)
    for label, marks in by_label.items():
        ours = [each["uncached_tokens"] for each in marks]
        theirs = [each["baseline_uncached_tokens"] for each in marks]
        beside = "" if None in theirs else f", where the baseline prefilled {fmean(theirs):,.0f}"
        yield (
            f"Under {arm['name']}, a call with {label} prefilled {fmean(ours):,.0f} tokens on "
            f"average (from {min(ours):,} to {max(ours):,}){beside}. See marks in the JSON."
        )
