import unittest

from confstack.settings import load


class Load(unittest.TestCase):
    def test_later_layers_win(self):
        self.assertEqual(load({"workers": 4}, {"workers": 8})["workers"], 8)

    def test_sections_are_merged(self):
        self.assertEqual(set(load({"db": {"port": 6432}})["db"]), {"host", "port"})

    def test_environment(self):
        self.assertEqual(load(environ={"APP_DB__PORT": "1", "DB": "x"})["db"]["port"], 1)
