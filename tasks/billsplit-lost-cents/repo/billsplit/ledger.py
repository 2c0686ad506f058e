"""A group's expenses."""

from collections import Counter

from billsplit.money import shares, to_cents


class Ledger:
    def __init__(self):
        self.expenses = []

    def add(self, payer, amount, sharers):
        self.expenses.append((payer, to_cents(amount), list(sharers)))

    def balances(self):
        totals = Counter()
        for payer, cents, sharers in self.expenses:
            totals[payer] += cents
            for person, share in zip(sharers, shares(cents, len(sharers)), strict=True):
                totals[person] -= share
        return dict(totals)
