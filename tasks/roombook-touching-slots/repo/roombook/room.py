"""One room's bookings."""

from roombook.slot import Slot


class Conflict(Exception):
    pass


class Room:
    def __init__(self):
        self.bookings = {}

    def book(self, text, title):
        slot = Slot.parse(text)
        for taken, other in self.bookings.items():
            if slot.overlaps(taken):
                raise Conflict(f"{slot} clashes with {other} at {taken}")
        self.bookings[slot] = title

    def cancel(self, text):
        del self.bookings[Slot.parse(text)]
