"""Finds keys and passwords in a text: by their shape, or by what stands before them."""

import os
import re
from collections.abc import Iterator
from functools import cache, lru_cache

# detect-secrets knows these services' keys. Its other detectors guess from a line's words, which
# takes much of any source code for a secret.
DETECTORS = {"aws", "azure_storage_key", "discord", "gitlab_token", "mailchimp", "pypi_token"}
DETECTORS |= {"sendgrid", "slack", "square_oauth", "stripe", "telegram_token", "twilio"}
START = r"(?:(?<![\w.~-])|(?<=\\[nrt])|(?<=%[0-9A-F]{2})|(?<=^-)|(?<=\dm))"
"""Of a word, perhaps behind an escaped line break or character, a diff's minus or a colour."""
# Those that it lacks, which are mostly of the providers of models, or knows in one length only.
SHAPES = re.compile(
    START + r"(?:sk-[\w-]{16,}|(?:hf|gsk|r8|npm|gh[pousr]|[rs]k_(?:live|test))_[A-Za-z0-9]{20,}"
    r"|github_pat_\w{20,}|(?:xai|nvapi|pplx|csk|tvly)-[\w-]{24,}|AIza[\w-]{30,}|ya29\.[\w-]{20,}"
    r"|xox[abprs]-[\w-]{10,}|eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]*)"
)
SHORTEST_SHAPE, LONGEST_CACHED = 19, 300
WORD = re.compile(r"[a-z]{1,15}\d{0,2}|(?:[A-Z][a-z]{2,})+|\w{0,4}|\d{1,8}")
PRIVATE_KEY = re.compile(
    r"-----BEGIN [A-Z ]*PRIVATE KEY(?s:.{0,9999}?PRIVATE KEY(?: BLOCK)?-----|[\w\s+/=:,\\-]*)"
)
QUOTE, VALUE = r"""\\*["']?""", r"[\w+/.~-]"
# Each is tried only on a text that holds one of its words. Its first group is the secret.
BY_CONTEXT = {
    ("://",): r"://([^/\s:@]*:[^/\s@]+|[\w-]{16,})@",
    ("Bearer ", "bearer ", "Basic "): rf"(?:[Bb]earer|: Basic) ({VALUE}{{16,}}=*)",
    # As a shell or a .env file sets it.
    ("KEY=", "TOKEN=", "SECRET=", "PASSWORD=", "PASSWD="): (
        rf"(?:_KEY|APIKEY|TOKEN|SECRET|PASSWORD|PASSWD)={QUOTE}"
        r"""(?![$/~<{(\[%]|[\w.]+[(\[])([^\s"'\\]{8,})"""
    ),
    # As code or a header does, where only a value of letters and digits is taken for one.
    ("key", "Key", "KEY", "oken", "OKEN", "ecret", "ECRET", "assword", "ASSWORD"): (
        r"(?:[_-](?:key|Key|KEY)|apikey|apiKey|[Tt]oken|TOKEN|[Ss]ecret|SECRET|[Pp]assword|PASSWORD)"
        rf"{QUOTE} ?[:=] ?{QUOTE}(?=[\w+/-]*\d[A-Za-z])(?=[\w+/-]*[A-Za-z]\d)"
        r"([\w+/-]{12,}=*)(?![\w(.\[])"
    ),
}
SECRET_NAME = re.compile(r"(KEY|TOKEN|SECRET|PASSWORD|PASSWD)S?\d*(_|$)", re.IGNORECASE)
ABOUT_A_SECRET = re.compile(r"_(NAME|PATH|FILE|DIR|URL|TYPE|MODEL)$", re.IGNORECASE)


def in_environment() -> set[str]:
    return {
        value
        for name, value in os.environ.items()
        if SECRET_NAME.search(name) and not ABOUT_A_SECRET.search(name)
        if len(value) >= 12 and not value.startswith("/")
    }


def by_shape(text: str) -> Iterator[str]:
    for word in {word for word in text.split() if len(word) >= SHORTEST_SHAPE}:
        yield from (_in_word if len(word) <= LONGEST_CACHED else _in_word.__wrapped__)(word)
    if "PRIVATE KEY" in text:
        yield from PRIVATE_KEY.findall(text)


def by_context(text: str) -> Iterator[str]:
    for words, pattern in BY_CONTEXT.items():
        if any(word in text for word in words):
            yield from re.findall(pattern, text)


@lru_cache(maxsize=100_000)
def _in_word(word: str) -> list[str]:
    # A name such as sk-learn-fix-ridge has a key's start, but is made of words.
    found = [
        key for key in SHAPES.findall(word) if not all(map(WORD.fullmatch, re.split("[-_]", key)))
    ]
    if re.search(r"\d|[A-Z]{8}", word):
        found += (match[0] for match in _known_shapes().finditer(word))
    return found


@cache
def _known_shapes() -> re.Pattern[str]:
    from detect_secrets.core.plugins.util import get_mapping_from_secret_type_to_class
    from detect_secrets.plugins.base import RegexBasedDetector

    kinds: dict[str, type] = get_mapping_from_secret_type_to_class()
    patterns = (
        each.pattern
        for kind in kinds.values()
        if kind.__module__.rpartition(".")[2] in DETECTORS and issubclass(kind, RegexBasedDetector)
        for each in kind().denylist
    )
    return re.compile(rf"{START}(?:{'|'.join(patterns)})[A-Za-z0-9]*")
