import unittest

from meterbox.batches import batches
from meterbox.reading import Reading, parse
from meterbox.usage import used


class Meterbox(unittest.TestCase):
    def test_parse(self):
        self.assertEqual(parse("east,60,120\n"), Reading("east", 60, 120))

    def test_used(self):
        self.assertEqual(used([Reading("east", 0, 100), Reading("east", 60, 130)]), 30)

    def test_one_batch(self):
        self.assertEqual(list(batches([Reading("east", 0, 100)])), ["east,0,100\n"])
