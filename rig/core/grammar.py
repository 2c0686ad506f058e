"""A number with the words that follow it."""

import re
from collections.abc import Sequence

SINGULARS = {"are": "is", "were": "was", "have": "has", "lack": "lacks", "their": "its"}
FIRST_NOUN = re.compile(r"\b(\w+?)(ies|s)\b((?: that| without)?)(?: (are|were|have|lack|their)\b)?")


def counted(count: float, plural: str) -> str:
    """For one, `attempts are done` becomes `1 attempt is done`. Give it no text of a user's."""

    def singular(found: re.Match[str]) -> str:
        verb = f" {SINGULARS[found[4]]}" if found[4] else ""
        return f"{found[1]}{'y' * (found[2] == 'ies')}{found[3]}{verb}"

    return f"{count:,.0f} {FIRST_NOUN.sub(singular, plural, 1) if count == 1 else plural}"


def listed(items: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))
