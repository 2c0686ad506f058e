"""The comparisons of a study in which some arms run without prefix caching."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from rig.record.schema import UNCACHED, ArmEntry


class Comparison(NamedTuple):
    name: str
    baseline: str
    changes: Literal["policy", "caching"]
    """The one thing in which the two arms differ."""


def like_with_like(arms: Sequence[ArmEntry], baseline: str) -> tuple[list[str], list[Comparison]]:
    """The arms to compare with the baseline, and the further comparisons.

    An arm whose caching is not the baseline's would differ from it in two things. So it is compared
    with the baseline's twin, the same policy with the other caching, if the study has that.
    """
    named = {arm.fingerprint: arm.name for arm in reversed(arms)}
    base = next(arm for arm in arms if arm.name == baseline)
    twin = named.get(_twin_fingerprint(base))
    others = [arm.name for arm in arms if twin and arm.uncached != base.uncached]
    further = [Comparison(name, twin, "policy") for name in others if twin and name != twin]
    further += [
        Comparison(cached, arm.name, "caching")
        for arm in arms
        if arm.uncached and (cached := named.get(_twin_fingerprint(arm)))
    ]
    return [arm.name for arm in arms if arm.name not in (baseline, *others)], further


def _twin_fingerprint(arm: ArmEntry) -> str:
    return arm.fingerprint.removesuffix(UNCACHED) if arm.uncached else arm.fingerprint + UNCACHED
