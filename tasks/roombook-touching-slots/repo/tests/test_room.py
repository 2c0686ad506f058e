import unittest

from roombook.room import Conflict, Room
from roombook.search import free_slots


class Booking(unittest.TestCase):
    def setUp(self):
        self.room = Room()
        self.room.book("09:00-10:00", "planning")

    def test_clash(self):
        for slot in ("09:59-11:00", "08:00-09:01", "09:15-09:30", "08:00-12:00"):
            self.assertRaises(Conflict, self.room.book, slot, "review")

    def test_gaps(self):
        self.assertEqual(free_slots(self.room, "08:00-12:00"), ["08:00-09:00", "10:00-12:00"])
