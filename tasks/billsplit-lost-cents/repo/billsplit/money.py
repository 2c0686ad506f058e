"""Amounts of money, in whole cents."""

from decimal import Decimal


def to_cents(text):
    amount = Decimal(text) * 100
    if amount != amount.to_integral_value():
        raise ValueError(f"{text} has a fraction of a cent")
    return int(amount)


def to_text(cents):
    sign = "-" if cents < 0 else ""
    return f"{sign}{abs(cents) // 100}.{abs(cents) % 100:02d}"


def shares(cents, people):
    """Divide an amount evenly."""
    if people < 1:
        raise ValueError("nobody to share with")
    return [cents // people] * people
