"""Keeps text from names, logs and models from acting on the terminal."""

import re
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console


def plain(text: str) -> str:
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "\N{REPLACEMENT CHARACTER}", text)


def say(text: str) -> None:
    print(plain(text), file=sys.stderr, flush=True)


def plain_console(stderr: bool = False) -> "Console":
    from rich.console import Console  # here, so that an error's message does not wait for it

    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)
