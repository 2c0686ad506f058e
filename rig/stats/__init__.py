"""Figures computed from the record alone."""
