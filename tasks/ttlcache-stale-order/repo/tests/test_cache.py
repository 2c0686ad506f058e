import unittest

from ttlcache.cache import Cache
from ttlcache.clock import ManualClock


class Eviction(unittest.TestCase):
    def test_expiry(self):
        clock = ManualClock()
        cache = Cache(2, ttl=10, clock=clock)
        cache.put("a", 1)
        clock.advance(10)
        self.assertIsNone(cache.get("a"))

    def test_reading_is_use(self):
        cache = Cache(2)
        cache.put("a", 1)
        cache.put("b", 2)
        cache.get("a")
        cache.put("c", 3)
        self.assertEqual([cache.get(key) for key in "abc"], [1, None, 3])
