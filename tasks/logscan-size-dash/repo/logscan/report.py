"""Totals over a log."""

from collections import Counter
from dataclasses import dataclass, field

from logscan.parse import parse_line


@dataclass
class Summary:
    statuses: Counter = field(default_factory=Counter)
    bytes_sent: int = 0
    malformed: int = 0


def summarize(lines):
    summary = Summary()
    for line in filter(str.strip, lines):
        request = parse_line(line)
        if request is None:
            summary.malformed += 1
            continue
        summary.statuses[request.status] += 1
        summary.bytes_sent += request.size
    return summary
