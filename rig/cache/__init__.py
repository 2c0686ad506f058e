"""The rules by which a prefix cache hits. Nothing here reads a file or a clock."""
