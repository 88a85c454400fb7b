"""A lock that says why a run is waiting for it."""

from contextlib import AbstractContextManager

from pixkiln.tasks._system.home import lock


def announced_lock(name: str, reason: str) -> AbstractContextManager[None]:
    return lock(name, reason, quiet_seconds=0)
