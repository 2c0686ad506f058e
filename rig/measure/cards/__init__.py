"""Seconds and joules on a card that is not at hand, from its data sheet and the model's shape."""
