instance_id: ttlcache-stale-order
repo: bundled/ttlcache
test_command: python -m unittest discover -s tests -t . -v -b
log_parser: unittest
FAIL_TO_PASS:
- tests.test_cache.Eviction.test_writing_is_use
PASS_TO_PASS:
- tests.test_cache.Eviction.test_expiry
- tests.test_cache.Eviction.test_reading_is_use
