instance_id: logscan-size-dash
repo: bundled/logscan
test_command: python -m unittest discover -s tests -t . -v -b
log_parser: unittest
FAIL_TO_PASS:
- tests.test_scan.Scan.test_no_body
PASS_TO_PASS:
- tests.test_scan.Scan.test_fields
- tests.test_scan.Scan.test_half_a_line
- tests.test_scan.Scan.test_other_sizes_stay_malformed
