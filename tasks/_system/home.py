"""The home folder, where pixkiln keeps its state, and the cache and locks inside it."""

import fcntl
import hashlib
import json
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from platformdirs import user_data_path

from pixkiln.model_zoo._atomic import atomic_folder
from pixkiln.tasks._system.checksums import is_intact, record_checksums

log = logging.getLogger(__name__)

_QUIET_SECONDS = 2
_locked_entries: dict[Path, int] = {}
"""The open file descriptor of each cache entry that this process protects from pruning."""


def expand_home(path: str) -> Path:
    """Expand `~` and `~user`. A path such as `~$draft.jpg`, which names no user, is unchanged."""
    try:
        return Path(path).expanduser()
    except (RuntimeError, ValueError):
        return Path(path)


def home() -> Path:
    configured = os.environ.get("PIXKILN_HOME")
    if configured:
        return Path(configured).expanduser().absolute()
    return user_data_path("pixkiln")


def cache() -> Path:
    return home() / "cache"


def prefect_database() -> Path:
    return home() / "prefect" / "prefect.db"


def fingerprint(*values: Any) -> str:
    """A SHA-256 digest of JSON-serializable values, which is the same in every process."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


@contextmanager
def lock(name: str, reason: str = "", *, quiet_seconds: float = _QUIET_SECONDS) -> Iterator[None]:
    """A lock among all processes that share this home. A longer wait is logged, with `reason`."""
    folder = home() / "locks"
    folder.mkdir(parents=True, exist_ok=True)
    file_lock = FileLock(folder / f"{name}.lock")
    try:
        file_lock.acquire(timeout=quiet_seconds)
    except Timeout:
        log.info(f"Waiting: {reason or f'another run holds the lock on {name}'}.")
        file_lock.acquire()
    try:
        yield
    finally:
        file_lock.release()


def protect_from_pruning(entry: Path) -> bool:
    """Hold a shared lock on a cache entry until this process ends, so that pruning skips it.

    Returns False if the entry does not exist.
    """
    try:
        descriptor = os.open(entry, os.O_RDONLY)
    except FileNotFoundError:
        return False
    fcntl.flock(descriptor, fcntl.LOCK_SH)
    if entry in _locked_entries:
        os.close(_locked_entries[entry])
    _locked_entries[entry] = descriptor
    os.utime(descriptor)  # The modification time records the last use.
    return entry.exists()  # It may have been pruned while this process waited for the lock.


def cache_entry(kind: str, key: str) -> Path:
    return cache() / kind / key[:32]


def is_cached(entry: Path) -> bool:
    """Whether the entry exists and is undamaged. If it exists, it is protected from pruning."""
    return protect_from_pruning(entry) and is_intact(entry)


def cached_folder(kind: str, key: str, fill: Callable[[Path], object]) -> Path:
    """The cache entry for `key`. If it is missing or damaged, one process calls `fill`."""
    entry = cache_entry(kind, key)
    # There is a lock for each key prefix, so that a slow entry holds up few others.
    with lock(f"{kind}-{key[:2]}", f"another run is filling the cache of {kind}"):
        if not is_cached(entry):
            with atomic_folder(entry) as draft:
                fill(draft)
                record_checksums(entry, draft)
            protect_from_pruning(entry)
    return entry
