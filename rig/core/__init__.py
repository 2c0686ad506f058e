"""What every other layer uses: messages, the clock, ids, errors, files and processes."""
