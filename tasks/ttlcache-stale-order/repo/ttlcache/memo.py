"""Remembers a function's results."""

from functools import wraps

MISSING = object()


def memoize(cache):
    def decorate(function):
        @wraps(function)
        def remembered(*args):
            key = (function.__qualname__, args)
            value = cache.get(key, MISSING)
            if value is MISSING:
                value = function(*args)
                cache.put(key, value)
            return value

        return remembered

    return decorate
