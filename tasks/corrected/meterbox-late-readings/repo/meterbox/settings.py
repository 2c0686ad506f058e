"""What differs between sites."""

UPLOAD_HOST = "ingest.example"
UPLOAD_PATH = "/readings"
BATCH_BYTES = 65536
DIAL_DIGITS = 5
