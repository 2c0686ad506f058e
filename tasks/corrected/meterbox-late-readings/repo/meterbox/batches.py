"""Packs readings into uploads that the server accepts."""

from meterbox import settings


def batches(readings):
    batch = ""
    for reading in readings:
        line = reading.as_line()
        if len(batch) + len(line) > settings.BATCH_BYTES:
            yield batch
            batch = ""
        batch += line
    if batch:
        yield batch
