"""Meters for energy, and for what would disturb a measurement."""
