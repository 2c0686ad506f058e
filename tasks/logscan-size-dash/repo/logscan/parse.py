"""Reads one line of the Common Log Format."""

import re
from collections import namedtuple

Request = namedtuple("Request", "host method path status size")
LINE = re.compile(
    r"(?P<host>\S+) \S+ \S+ \[[^]]+\] "
    r'"(?P<method>[A-Z]+) (?P<path>\S+)[^"]*" '
    r"(?P<status>\d{3}) (?P<size>\d+)$"
)


def parse_line(line):
    match = LINE.match(line.strip())
    if match is None:
        return None
    size = int(match["size"])
    return Request(match["host"], match["method"], match["path"], int(match["status"]), size)
