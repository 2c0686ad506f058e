instance_id: meterbox-late-readings
repo: bundled/meterbox
test_command: python -m unittest discover -s tests -t . -v -b
log_parser: unittest
FAIL_TO_PASS:
- tests.test_meterbox.Meterbox.test_batch_limit
- tests.test_meterbox.Meterbox.test_late_reading_and_full_turn
PASS_TO_PASS:
- tests.test_meterbox.Meterbox.test_one_batch
- tests.test_meterbox.Meterbox.test_parse
- tests.test_meterbox.Meterbox.test_used
