"""Meters for time, tokens and energy."""
