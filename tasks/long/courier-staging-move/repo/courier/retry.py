"""Tries again when a service is briefly away."""

import time


class GaveUp(Exception):
    """Every attempt failed. The last failure is the cause."""


def with_retries(work, attempts, pause_s, sleep=time.sleep):
    """Call `work` up to `attempts` times, and pause twice as long after each failure."""
    failure = None
    for number in range(1, attempts):
        try:
            return work()
        except ConnectionError as error:
            failure = error
            sleep(pause_s * 2 ** (number - 1))
    raise GaveUp(f"after {attempts} attempts") from failure
