"""Stands between any agent and its server: records each call, and applies a policy."""
