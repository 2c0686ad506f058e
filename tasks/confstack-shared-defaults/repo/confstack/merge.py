"""Lays one nested dict over another."""


def merge(base, layer):
    """Give the settings of `base` with those of `layer` on top. Lists are replaced whole."""
    for key, value in layer.items():
        if isinstance(value, dict) and isinstance(base.get(key), dict):
            merge(base[key], value)
        else:
            base[key] = value
    return base
