"""A lock that says why a run is waiting for it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from filelock import Timeout

from pixkiln.tasks._system.home import lock

log = logging.getLogger(__name__)


@contextmanager
def announced_lock(name: str, reason: str) -> Iterator[None]:
    file_lock = lock(name)
    try:
        file_lock.acquire(blocking=False)
    except Timeout:
        log.info(f"Waiting: {reason}.")
        file_lock.acquire()
    try:
        yield
    finally:
        file_lock.release()
