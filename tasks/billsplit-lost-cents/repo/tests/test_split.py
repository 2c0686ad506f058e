import unittest

from billsplit.ledger import Ledger
from billsplit.money import shares, to_cents, to_text
from billsplit.settle import transfers


class Split(unittest.TestCase):
    def test_text(self):
        self.assertEqual(to_text(to_cents("-12.05")), "-12.05")

    def test_even(self):
        self.assertEqual(shares(900, 3), [300, 300, 300])

    def test_settle(self):
        ledger = Ledger()
        ledger.add("ann", "30.00", ["ann", "bo"])
        self.assertEqual(transfers(ledger.balances()), [("bo", "ann", 1500)])
