"""Policies: functions from the full history to the messages that the model sees."""
