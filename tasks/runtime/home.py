"""The home folder, where pixkiln keeps its state, and the checked cache and the locks inside it.

A hidden file beside each cache entry records each file's size, modification time and CRC-32. A
large file is read again only if its time has changed, so checking an entry costs little.
"""

import fcntl
import hashlib
import json
import logging
import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from platformdirs import user_data_path

from pixkiln.model_zoo.atomic import atomic_folder, write_json

_ALWAYS_READ_BYTES = 2**20
_READ_BYTES = 2**20

log = logging.getLogger(__name__)

_QUIET_SECONDS = 2
_locked_entries: dict[Path, int] = {}
"""The open file descriptor of each cache entry that this process protects from pruning."""


def checksum_file(entry: Path) -> Path:
    return entry.with_name(f".{entry.name}.checksums")


def record_checksums(entry: Path, draft: Path | None = None) -> None:
    """`draft` is the complete folder that is about to be renamed to `entry`."""
    folder = draft or entry
    records = {}
    for path in folder.rglob("*"):
        if path.is_file():
            status = path.stat()
            records[str(path.relative_to(folder))] = [
                status.st_size,
                status.st_mtime_ns,
                _crc(path),
            ]
    write_json(checksum_file(entry), records)


def is_intact(entry: Path) -> bool:
    """Whether the entry has checksums, and each of its files still matches."""
    try:
        records = json.loads(checksum_file(entry).read_bytes())
        was_touched = False
        for name, (size, modified, crc) in records.items():
            status = (entry / name).stat()
            if status.st_size != size:
                return False
            is_touched = status.st_mtime_ns != modified
            if (is_touched or size <= _ALWAYS_READ_BYTES) and _crc(entry / name) != crc:
                return False
            records[name] = [size, status.st_mtime_ns, crc]
            was_touched |= is_touched
    except (OSError, ValueError, TypeError, AttributeError):
        return False
    if was_touched:  # The cache was copied or restored. Without this, every run would read it all.
        with suppress(OSError):
            write_json(checksum_file(entry), records)
    return bool(records)


def _crc(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(_READ_BYTES):
            crc = zlib.crc32(block, crc)
    return crc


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


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def lock(name: str, reason: str = "", *, quiet_seconds: float = _QUIET_SECONDS) -> Iterator[None]:
    """A lock among all processes that share this home. A longer wait is logged, with `reason`.

    A name that is an absolute path makes a lock there, for all processes that share that folder.
    """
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
    stop_protecting(entry)
    _locked_entries[entry] = descriptor
    os.utime(descriptor)  # The modification time records the last use.
    return entry.exists()  # It may have been pruned while this process waited for the lock.


def stop_protecting(entry: Path) -> None:
    """For a process that runs for months, and is done with the entry."""
    descriptor = _locked_entries.pop(entry, None)
    if descriptor is not None:
        os.close(descriptor)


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


def announced_lock(name: str, reason: str) -> AbstractContextManager[None]:
    return lock(name, reason, quiet_seconds=0)
