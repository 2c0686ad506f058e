import unittest

from logscan.parse import parse_line
from logscan.report import summarize

START = '192.0.2.1 - - [03/Mar/2024:10:00:01 +0000] "GET /a HTTP/1.1" '


class Scan(unittest.TestCase):
    def test_fields(self):
        self.assertEqual(parse_line(START + "200 12"), ("192.0.2.1", "GET", "/a", 200, 12))

    def test_half_a_line(self):
        self.assertEqual(summarize([START, ""]).malformed, 1)
