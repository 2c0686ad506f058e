"""Finds the gaps between bookings."""

from roombook.slot import Slot


def free_slots(room, hours, at_least=15):
    day = Slot.parse(hours)
    gaps = []
    cursor = day.start
    for taken in sorted(slot for slot in room.bookings if slot.overlaps(day)):
        gaps.append(Slot(cursor, taken.start))
        cursor = max(cursor, taken.end)
    gaps.append(Slot(cursor, day.end))
    return [str(gap) for gap in gaps if gap.end - gap.start >= at_least]
