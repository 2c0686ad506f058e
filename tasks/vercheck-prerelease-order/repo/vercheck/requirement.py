"""Requirements such as >=1.2.0,<2.0.0."""

import operator
import re

from vercheck.version import sort_key

OPERATORS = {
    ">=": operator.ge,
    "<=": operator.le,
    "==": operator.eq,
    ">": operator.gt,
    "<": operator.lt,
}


def satisfies(version, requirement):
    for clause in filter(str.strip, requirement.split(",")):
        match = re.fullmatch(r"\s*([<>]=?|==)(.+)", clause)
        if match is None:
            raise ValueError(f"not a comparison: {clause!r}")
        if not OPERATORS[match[1]](sort_key(version), sort_key(match[2])):
            return False
    return True
