"""Recorded trajectories and request logs, from any agent."""
