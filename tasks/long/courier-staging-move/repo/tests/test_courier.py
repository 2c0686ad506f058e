import unittest
from unittest.mock import Mock

from courier import rates, retry, settings, worker


class Courier(unittest.TestCase):
    def test_whole_kilograms(self):
        self.assertEqual(rates.billed_kg(2000), 2)

    def test_second_attempt(self):
        work = Mock(side_effect=[ConnectionError, "done"])
        self.assertEqual(retry.with_retries(work, 3, 0), "done")

    def test_set_aside(self):
        fetch = Mock(side_effect=["label", retry.GaveUp])
        lines = ["A;20095;500", "", "B;80331;900"]
        result = worker.drain(lines, settings.settings_for("local"), fetch)
        self.assertEqual(result, ({"A": "label"}, ["B"]))
