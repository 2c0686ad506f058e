"""A parcel, as the queue describes it."""

from dataclasses import dataclass

ISLAND_PREFIXES = ("18", "25", "26")


@dataclass(frozen=True)
class Parcel:
    code: str
    postcode: str
    grams: int

    @property
    def zone(self):
        if self.postcode.startswith(ISLAND_PREFIXES):
            return "island"
        return "near" if self.postcode.startswith("2") else "far"


def parse_parcel(line):
    """A line of the queue holds a code, a postcode and a weight in grams."""
    code, postcode, grams = (field.strip() for field in line.split(";"))
    return Parcel(code, postcode, int(grams))
