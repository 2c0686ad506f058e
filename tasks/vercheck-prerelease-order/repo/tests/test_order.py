import unittest

from vercheck.pick import newest, updates


class Order(unittest.TestCase):
    def test_requirement(self):
        self.assertEqual(newest(["1.2.0", "1.10.1", "2.0.0"], ">=1.2.0,<2.0.0"), "1.10.1")

    def test_release_follows_its_candidates(self):
        self.assertEqual(updates("1.0.0-rc.1", ["1.0.0", "1.0.0-beta"]), ["1.0.0"])

    def test_build_is_ignored(self):
        self.assertEqual(updates("1.0.0+a", ["1.0.0+b"]), [])
