"""Python's garbage collector, in the processes that are pixkiln's own."""

import atexit
import gc

_ALLOCATIONS_BETWEEN_COLLECTIONS = 50_000


def collect_garbage_rarely() -> None:
    """At Python's default, collections take a third of the time to import and to list files."""
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)  # The collection at exit takes a second once torch is imported.
