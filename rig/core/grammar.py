"""Messages are written in the plural. This mends one that turns out to be about a single thing."""

import re

NOUNS = (
    "agent|arm|attempt|block|break|call|conversation|error|fact|file|image|item|line|message|part|"
    "piece|recording|request|result|spike|task|time|token|turn"
)
IRREGULAR = {"trajectories": "trajectory", "copies": "copy", "replies": "reply", "tries": "try"}
IRREGULAR |= {"entries": "entry"}
VERBS = {" are": " is", " were": " was", " have": " has", " lack": " lacks", " their": " its"}
ONE = re.compile(
    r"(?<![\w.,/=:-])(1 (?:(?:more|lost|source|format|tool|invalid) )?)"
    rf"(?:({NOUNS})s|({'|'.join(IRREGULAR)}))\b"
    rf"((?: that| without)?)((?:{'|'.join(VERBS)})\b)?"
)


def singular(text: str) -> str:
    """For example, `1 attempts are done` becomes `1 attempt is done`."""
    return ONE.sub(lambda m: m[1] + (m[2] or IRREGULAR[m[3]]) + m[4] + VERBS.get(m[5], ""), text)
