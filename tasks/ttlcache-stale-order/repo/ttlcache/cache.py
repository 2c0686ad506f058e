"""The cache itself. Its oldest entry is first in the dict."""

import time
from collections import OrderedDict


class Cache:
    def __init__(self, capacity, ttl=60, clock=time.monotonic):
        self.capacity = capacity
        self.ttl = ttl
        self.clock = clock
        self.entries = OrderedDict()

    def get(self, key, default=None):
        if key not in self.entries:
            return default
        value, expires = self.entries[key]
        if self.clock() >= expires:
            del self.entries[key]
            return default
        self.entries.move_to_end(key)
        return value

    def put(self, key, value):
        self.entries[key] = (value, self.clock() + self.ttl)
        while len(self.entries) > self.capacity:
            self.entries.popitem(last=False)
