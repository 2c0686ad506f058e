"""The work that is measured: an agent on tasks, or recorded turns."""
