instance_id: vercheck-prerelease-order
repo: bundled/vercheck
test_command: python -m unittest discover -s tests -t . -v -b
log_parser: unittest
FAIL_TO_PASS:
- tests.test_order.Order.test_numbers_before_words
- tests.test_order.Order.test_numeric_identifiers
PASS_TO_PASS:
- tests.test_order.Order.test_build_is_ignored
- tests.test_order.Order.test_release_follows_its_candidates
- tests.test_order.Order.test_requirement
