"""A stretch of the day."""

from typing import NamedTuple


def minutes(text):
    hour, minute = map(int, text.split(":"))
    return hour * 60 + minute


class Slot(NamedTuple):
    start: int
    end: int

    @classmethod
    def parse(cls, text):
        start, end = map(minutes, text.split("-"))
        if not 0 <= start < end <= 24 * 60:
            raise ValueError(f"not a slot: {text}")
        return cls(start, end)

    def overlaps(self, other):
        return self.start <= other.end and other.start <= self.end

    def __str__(self):
        return "-".join(f"{time // 60:02d}:{time % 60:02d}" for time in self)
