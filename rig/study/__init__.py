"""The live study: the agent, its tasks and their sandboxes, and made-up work for calibration."""
