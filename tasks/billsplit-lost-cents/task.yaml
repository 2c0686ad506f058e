instance_id: billsplit-lost-cents
repo: bundled/billsplit
test_command: python -m unittest discover -s tests -t . -v -b
log_parser: unittest
FAIL_TO_PASS:
- tests.test_split.Split.test_balances_cancel
- tests.test_split.Split.test_spare_cents_go_first
PASS_TO_PASS:
- tests.test_split.Split.test_even
- tests.test_split.Split.test_settle
- tests.test_split.Split.test_text
