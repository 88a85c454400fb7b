"""Locks that stop two jobs from using the same GPU, on the worker's machine or on an SSH host."""

import fcntl
import os
from contextlib import suppress
from pathlib import Path

LOCK_FOLDER = Path("/tmp")
"""All users and homes share the GPUs, so this follows neither PIXKILN_HOME nor TMPDIR."""


def lock(gpu: str, *, shared: bool = False) -> int | None:
    """Lock a GPU by its UUID, and return the file descriptor. None if the GPU is taken.

    The lock lasts until every copy of the descriptor is closed.
    """
    descriptor = _open_lock_file(gpu)
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor


def reserve(gpus: list[str], count: int) -> dict[str, int] | None:
    """Lock `count` of the GPUs, or none if too few are free. Returns the descriptors, by UUID."""
    locks: dict[str, int] = {}
    for gpu in gpus:
        if len(locks) == count:
            break
        descriptor = lock(gpu)
        if descriptor is not None:
            locks[gpu] = descriptor
    if len(locks) == count:
        return locks
    release(locks)
    return None


def release(locks: dict[str, int]) -> None:
    for descriptor in locks.values():
        os.close(descriptor)


def _open_lock_file(gpu: str) -> int:
    path = LOCK_FOLDER / f"pixkiln-{gpu}.lock"
    with suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL))
        path.chmod(0o444)  # Other users' jobs must be able to lock it too.
    return os.open(path, os.O_RDONLY)
