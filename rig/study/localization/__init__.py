"""Localization: the agent names the functions and classes that an issue is about."""
