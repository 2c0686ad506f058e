"""Takes a policy's text apart: into the links of a chain, and a sweep into its arms."""

import re
from itertools import product

from rig.core.errors import BadInput
from rig.core.touched import QUOTED

MAX_ARMS = 500
VALUES = re.compile(rf"(?<=[:,])\s*(\w+)\s*=((?:{QUOTED}|[^,+])*)")


def split(text: str, separator: str) -> list[str]:
    """Split, but not inside quotes."""
    return re.findall(rf"(?:{QUOTED}|[^{re.escape(separator)}])+", text) or [""]


def links(spec: str) -> list[str]:
    """`trim+mask-5` has two. A plus in a folder's or file's name does not start one."""
    found: list[str] = []
    for piece in split(spec, "+"):
        if found and "/" in found[-1] and ":" not in found[-1]:
            found[-1] += f"+{piece}"
        else:
            found.append(piece.strip())
    return found


def expand(spec: str) -> list[tuple[str, str]]:
    """Each policy that `keep=3/5/10` stands for, with the settings that tell it from the others."""
    swept = [(m, split(m[2], "/")) for m in VALUES.finditer(spec) if len(split(m[2], "/")) > 1]
    arms: list[tuple[str, str]] = []
    for values in product(*(values for _, values in swept)):
        if len(arms) == MAX_ARMS:
            raise BadInput(f"the sweep '{spec}' has more than {MAX_ARMS} arms.")
        chosen = [(m, value.strip()) for (m, _), value in zip(swept, values, strict=True)]
        text = spec
        for match, value in reversed(chosen):
            text = text[: match.start(2)] + value + text[match.end(2) :]
        arms.append((text, ",".join(f"{match[1]}={value}" for match, value in chosen)))
    return arms
