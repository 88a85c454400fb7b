"""Where pixkiln keeps its state, and the cache's rule for what is in use."""

import fcntl
import hashlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock
from platformdirs import user_data_path

from pixkiln.model_zoo._atomic import atomic_folder

_held: dict[Path, int] = {}


def expand_home(path: str) -> Path:
    """A name such as ~$draft.jpg, which starts with no user's, stays as it is."""
    try:
        return Path(path).expanduser()
    except (RuntimeError, ValueError):
        return Path(path)


def home() -> Path:
    given = os.environ.get("PIXKILN_HOME")
    return Path(given).expanduser().absolute() if given else user_data_path("pixkiln")


def cache() -> Path:
    return home() / "cache"


def fingerprint(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def lock(name: str) -> FileLock:
    """A lock among all processes that share this home."""
    (home() / "locks").mkdir(parents=True, exist_ok=True)
    return FileLock(home() / "locks" / f"{name}.lock")


def protect_from_pruning(entry: Path) -> bool:
    """Keep a cache entry from pruning until this process ends. False if it does not exist."""
    try:
        descriptor = os.open(entry, os.O_RDONLY)
    except FileNotFoundError:
        return False
    fcntl.flock(descriptor, fcntl.LOCK_SH)
    if entry in _held:
        os.close(_held[entry])
    _held[entry] = descriptor
    os.utime(descriptor)
    return entry.exists()


def cache_entry(kind: str, key: str) -> Path:
    return cache() / kind / key[:32]


def cached_folder(kind: str, key: str, fill: Callable[[Path], object]) -> Path:
    """The cache entry for `key`. If there is none, `fill` writes it: once, and atomically."""
    entry = cache_entry(kind, key)
    with lock(f"{kind}-{key[:2]}"):  # Other entries need not wait for a slow one.
        if not protect_from_pruning(entry):
            with atomic_folder(entry) as draft:
                fill(draft)
            protect_from_pruning(entry)
    return entry
