"""The run folder: an append-only record from which every table is computed."""
