instance_id: roombook-touching-slots
repo: bundled/roombook
test_command: python -m unittest discover -s tests -t . -v -b
log_parser: unittest
FAIL_TO_PASS:
- tests.test_room.Booking.test_ends_when_another_starts
- tests.test_room.Booking.test_starts_when_another_ends
PASS_TO_PASS:
- tests.test_room.Booking.test_clash
- tests.test_room.Booking.test_gaps
