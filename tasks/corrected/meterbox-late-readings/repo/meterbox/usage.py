"""How much water went through a meter."""

from itertools import pairwise

from meterbox import settings

FULL_TURN = 10**settings.DIAL_DIGITS


def step(before, after):
    """The litres between two readings that follow each other."""
    return after.litres - before.litres


def used(readings):
    """The litres between the first reading of a meter and its last."""
    ordered = list(readings)
    return sum(step(before, after) for before, after in pairwise(ordered))
