instance_id: confstack-shared-defaults
repo: bundled/confstack
test_command: python -m unittest discover -s tests -t . -v -b
log_parser: unittest
FAIL_TO_PASS:
- tests.test_load.Load.test_layers_are_left_alone
- tests.test_load.Load.test_nothing_leaks
PASS_TO_PASS:
- tests.test_load.Load.test_environment
- tests.test_load.Load.test_later_layers_win
- tests.test_load.Load.test_sections_are_merged
