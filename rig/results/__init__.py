"""The figures of a finished record, and their statistics."""
