"""A study's settings, and their YAML."""
