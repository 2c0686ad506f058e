import sys
from pathlib import Path

from logscan.report import summarize

summary = summarize(Path(sys.argv[1]).read_text().splitlines())
for status, count in sorted(summary.statuses.items()):
    print(f"status {status}: {count}")
print(f"bytes sent: {summary.bytes_sent}")
print(f"malformed lines: {summary.malformed}")
