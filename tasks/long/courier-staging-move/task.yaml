instance_id: courier-staging-move
repo: bundled/courier
test_command: python -m unittest discover -s tests -t . -v -b
log_parser: unittest
FAIL_TO_PASS:
- tests.test_courier.Courier.test_begun_kilogram
- tests.test_courier.Courier.test_last_attempt
- tests.test_courier.Courier.test_staging_port
PASS_TO_PASS:
- tests.test_courier.Courier.test_second_attempt
- tests.test_courier.Courier.test_set_aside
- tests.test_courier.Courier.test_whole_kilograms
