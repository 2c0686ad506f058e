"""One reading of one meter."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Reading:
    meter: str
    minute: int
    litres: int

    def as_line(self):
        return f"{self.meter},{self.minute},{self.litres}\n"


def parse(line):
    meter, minute, litres = line.strip().split(",")
    return Reading(meter, int(minute), int(litres))
