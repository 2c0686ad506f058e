"""The entry point."""

from confstack.environ import from_environ
from confstack.merge import merge

DEFAULTS = {
    "db": {"host": "localhost", "port": 5432},
    "log": {"level": "info", "handlers": ["console"]},
    "workers": 2,
}


def load(*layers, environ=None):
    settings = dict(DEFAULTS)
    for layer in (*layers, from_environ(environ or {})):
        settings = merge(settings, layer)
    return settings
