"""Fits each provider's share of lost hits, and scores its rules on logs that were not fitted.

Usage: fit_providers.py FOLDER [LOGS...]

FOLDER has a CSV file of real calls for each provider, on which the share is fitted. The score is
on the main conversations of LOGS that share no call with those files. For a provider that LOGS
lack, it is on each half of its file, fitted on the other half. The rules are shown each call's
model, size and time, and the lifetime that it asked for. They are shown no hit.
"""

import csv
import json
import sys
from collections.abc import Iterator
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any

from rig.cache.provider import Prompt, ProviderCache
from rig.core.messages import Message
from rig.logs.load import EVERY_CALL, load_recordings
from rig.logs.trace import Trace
from rig.record.prices import for_policy, listed_prices
from rig.wire.providers import own_name, rules_of

Row = dict[str, Any]


def read(file: Path) -> list[list[Row]]:
    with file.open() as lines:
        rows = [
            {key: value if key == "model" else float(value or 0) for key, value in row.items()}
            for row in csv.DictReader(lines)
        ]
    return [list(log) for _, log in groupby(rows, lambda row: row["log"])]


def by_rules(log: list[Row]) -> Iterator[tuple[Row, float, bool]]:
    """Each call with its hit and whether its lifetime is long. What a prompt gains is a reply and
    a new message, and one that shrinks keeps its first message alone."""
    caches: dict[str, ProviderCache] = {}
    messages: list[Message] = []
    prompt, long = Prompt(), False

    def size(message: Message) -> float:
        return float(message.get("tokens", 0))

    def part(tokens: float) -> Message:
        return {"role": "user", "content": f"{len(messages)} {row['call']}", "tokens": tokens}

    for row in log:
        long = 2 * row["write_1h"] > row["cache_write"] if row["cache_write"] else long
        rules, cache = (
            rules_of(row["model"], long=long),
            caches.setdefault(row["model"], ProviderCache()),
        )
        if messages and row["prompt"] < sum(map(size, messages)):  # without the reply, or rewritten
            messages = messages[:-1] if row["prompt"] >= prompt.tokens else messages[:1]
        messages = [*messages, part(row["prompt"] - sum(map(size, messages)))]
        prompt = prompt.then(messages, None, size)
        yield row, min(row["prompt"], cache.hit(prompt, rules, row["seconds"])), long
        messages += [part(row["output"])] * rules.keeps_reply
        cache.store(prompt.then(messages, None, size), rules, row["seconds"])


def bills(logs: list[list[Row]]) -> tuple[float, float, float]:
    """The input bill as it was, by the rules with no loss, and with no cache at all."""
    real = sound = uncached = 0.0
    for row, hit, long in (call for log in logs for call in by_rules(log)):
        plain, read, write = for_policy(None, row["model"], long)
        short, dear = (for_policy(None, row["model"], each).write for each in (False, True))
        written = short * (row["cache_write"] - row["write_1h"]) + dear * row["write_1h"]
        rest = row["prompt"] - row["cache_read"] - row["cache_write"]
        real += read * row["cache_read"] + written + plain * rest
        sound += read * hit + write * (row["prompt"] - hit)
        uncached += write * row["prompt"]
    return real, sound, uncached


def fitted_share(logs: list[list[Row]]) -> float:
    real, sound, uncached = bills(logs)
    return max(0, (real - sound) / (uncached - sound))


def error(logs: list[list[Row]], share: float) -> float:
    real, sound, uncached = bills(logs)
    return (sound + share * (uncached - sound)) / real - 1


def rows_of(trace: Trace) -> list[Row]:
    return [
        {"call": number, "model": turn.model, "seconds": turn.at_s or 0}
        | {"prompt": used.prompt_tokens, "cache_read": used.cached_tokens or 0}
        | {"cache_write": used.written_tokens or 0, "write_1h": used.long_written_tokens or 0}
        | {"output": used.output_tokens or 0}
        for number, turn in enumerate(trace.turns)
        if (used := turn.usage)
        and used.prompt_tokens
        and own_name(turn.model)
        and listed_prices([turn.model])
    ]


def score(file: Path, others: list[list[Row]]) -> dict[str, Any]:
    def marks(log: list[Row]) -> set[tuple[float, ...]]:
        return {(a["prompt"], b["prompt"], b["cache_read"], b["output"]) for a, b in pairwise(log)}

    logs = read(file)
    rules, seen = rules_of(logs[0][0]["model"]), set().union(*map(marks, logs))
    held_out = [
        log
        for log in others
        if log[1:]
        and rules_of(log[0]["model"]).provider == rules.provider
        and not marks(log) & seen
    ]
    halves = [error(logs[a::2], fitted_share(logs[1 - a :: 2])) for a in (0, 1)]
    found = {"fitted_share": fitted_share(logs), "share_in_use": rules.lost_share, "halves": halves}
    sizes = {"logs": len(held_out), "calls": sum(map(len, held_out))}
    return found | (sizes | {"error": error(held_out, rules.lost_share)} if held_out else {})


def scores(folder: Path, paths: list[str]) -> dict[str, Any]:
    traces = load_recordings(paths, EVERY_CALL, False, only_counts=True).traces if paths else []
    others = list(map(rows_of, traces))
    return {file.stem: score(file, others) for file in sorted(folder.glob("*.csv"))}


if __name__ == "__main__":
    print(json.dumps(scores(Path(sys.argv[1]), sys.argv[2:]), indent=2))
