"""Turns balances into a short list of payments."""


def transfers(balances):
    """Let the deepest debtor pay the largest creditor, until one side runs out."""
    left = dict(balances)
    payments = []
    while left:
        debtor = min(left, key=left.get)
        creditor = max(left, key=left.get)
        cents = min(-left[debtor], left[creditor])
        if cents <= 0:
            break
        payments.append((debtor, creditor, cents))
        left[debtor] += cents
        left[creditor] -= cents
    return payments
