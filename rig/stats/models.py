"""The totals of each model, in a proxy's recording that has several."""

from collections import defaultdict

import numpy as np

from rig.record.prices import Prices
from rig.record.reader import Record
from rig.stats.document import Caveats, Figures
from rig.stats.rows import total

COUNTS = ("prompt_tokens", "cached_tokens", "output_tokens")


def by_model(record: Record, prices: Prices | None) -> list[Figures]:
    """The one that served most comes first."""
    usual, calls_of = record.manifest.study["model"], defaultdict(list)
    for attempt in record.attempts if record.manifest.proxied else ():
        for call in record.calls[attempt.attempt_id] if attempt.valid else ():
            calls_of[call.model].append(call)
    return [
        {"model": model, "calls": len(calls)}
        | {key: total(np.array([getattr(call, key) for call in calls], float)) for key in COUNTS}
        | {"cost": total(np.array([prices.bill(calls, usual)["cost"]])) if prices else None}
        for model, calls in sorted(calls_of.items(), key=lambda each: each[0] != usual)
    ]


def about_models(models: list[Figures], prices: Prices | None) -> Caveats:
    if not models[1:]:
        return {"notes": [], "warnings": []}
    notes, usual = [], models[0]["model"]
    for each in models:
        known = (key for key in COUNTS if each[key] is not None)
        figures = [f"{each[key]:,.0f} {key.replace('_', ' ')}" for key in known]
        figures += [] if each["cost"] is None else [f"a cost of {each['cost']:,.6g}"]
        notes.append(f"{each['model']} answered {each['calls']} calls: {', '.join(figures)}.")
    unpriced = [each["model"] for each in models if prices and not prices.of(each["model"], usual)]
    warning = (
        f"The prices are taken as those of {usual}. There are none for {', '.join(unpriced)}, so "
        "the whole cost is unknown. A price table takes them under 'models'."
    )
    return {"notes": notes, "warnings": [warning] if unpriced else []}
