"""Takes keys, host names and home paths out of what is to be published."""

import json
import os
import platform
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

KEY, HOST, HOME = "KEY-REMOVED", "host.invalid", "~"
SECRET_NAME = re.compile("KEY|TOKEN|SECRET|PASSWORD", re.IGNORECASE)
START = r"(?:(?<![\w.~-])|(?<=\\[nrt]))"  # of a word, perhaps behind an escaped line break
KEYS = re.compile(
    START + r"(?:sk-[\w-]{16,}|hf_[A-Za-z0-9]{20,}|gh[pousr]_\w{20,}|github_pat_\w{20,}"
    r"|AKIA[0-9A-Z]{16}|AIza[\w-]{30,}|xox[abprs]-[\w-]{10,})"
    r"|(?<=Bearer )[\w.~+/=-]{16,}"
    r"|(?<=://)(?:[^/\s:@]*:[^/\s@]+|[\w-]{16,})(?=@)"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----(?s:.{0,9999}?PRIVATE KEY-----|[\w\s+/=:,\\-]*)"
)
HOMES = START + r"(?:(?:/home|/Users)/[\w.-]+|[A-Z]:\\+Users\\+[\w.-]+)"


class Scrubber:
    def __init__(self, paths: Mapping[str, str], hosts: Iterable[str]) -> None:
        """`paths` are replaced by their values. This machine's name is added to the `hosts`."""
        self.found = Counter[str]()
        self._paths = sorted(paths.items(), key=lambda item: -len(item[0]))
        self._secrets = [
            value
            for name, value in os.environ.items()
            if SECRET_NAME.search(name) and len(value) >= 12 and not value.startswith("/")
        ]
        names = {*hosts, platform.node()} - {"localhost", "127.0.0.1", "::1"}
        # A name as short as "ai" or as plain as "server" is also a word, and stays in running text.
        self._hosts = [name for name in names if len(name) > 7 or re.search(r"[\d.-]", name)]
        home = str(Path.home()).rstrip("/")
        self._homes = re.compile(HOMES + rf"|{START}{re.escape(home)}(?![\w-])" * bool(home))

    def text(self, text: str) -> str:
        for path, name in self._paths:
            text = text.replace(path, name)
        for secret in self._secrets:
            self.found["keys"] += text.count(secret)
            text = text.replace(secret, KEY)
        hosts = [rf"(?<![\w-]){re.escape(name)}(?![\w-])" for name in self._hosts if name in text]
        rules: list[tuple[str, Any, str]] = [("keys", KEYS, KEY), ("home paths", self._homes, HOME)]
        for kind, pattern, instead in rules + [("host names", host, HOST) for host in hosts]:
            text, count = re.subn(pattern, instead, text)
            self.found[kind] += count
        return text

    def value(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self.text(key): self.value(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self.value, value))
        if isinstance(value, str) and value[:1] in ("{", "["):  # such as a tool call's arguments
            with suppress(ValueError, RecursionError):
                scrubbed = self.value(inner := json.loads(value))
                return value if scrubbed == inner else json.dumps(scrubbed)
        return self.text(value) if isinstance(value, str) else value
