"""Words and tables for the summary."""
