"""Import this before mini-swe-agent."""

import os

from rig.core.files import PACKAGE

# mini-swe-agent acts on import. Without these it prints a banner to standard output, creates a
# folder in the user's home, and loads the keys in its .env file into this process.
os.environ.setdefault("MSWEA_SILENT_STARTUP", "1")
os.environ.setdefault("MSWEA_GLOBAL_CONFIG_DIR", str(PACKAGE))
