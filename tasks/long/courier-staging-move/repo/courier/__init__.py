"""Prices parcels and fetches their shipping labels."""
