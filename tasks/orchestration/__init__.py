"""All that talks to Prefect, apart from the flows and the tasks themselves."""

import os

# Prefect sends telemetry as soon as it is imported, so this must be set before then.
os.environ.setdefault("DO_NOT_TRACK", "1")
