"""Atomic writes, of which a reader sees all or nothing, and what a full disk does to a write."""

import errno
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

FULL_DISK_CODES = (errno.ENOSPC, errno.EDQUOT)
_NEARLY_FULL_BYTES = 2**20
_BLOCK_BYTES = 2**20


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error and those that led to it. Libraries wrap a full disk in errors of their own."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)


def full_disk_error(error: BaseException) -> OSError | None:
    """The error among the causes that says that a disk, or a quota, is full."""
    for cause in causes(error):
        if isinstance(cause, OSError) and cause.errno in FULL_DISK_CODES:
            return cause
    return None


def is_nearly_full(path: Path) -> bool:
    try:
        usage = shutil.disk_usage(path)
    except OSError:
        return False
    return usage.total > 0 and usage.free < _NEARLY_FULL_BYTES  # Some mounts report no sizes.


def describe_full_disk(path: Path, code: int | None = errno.ENOSPC) -> str:
    """A sentence that names the disk by the folder at which it is mounted."""
    real_path = path.resolve()
    mount = next(each for each in (real_path, *real_path.parents) if os.path.ismount(each))
    disk = "Your quota on the disk" if code == errno.EDQUOT else "The disk"
    return f"{disk} at {mount} is full, so {path} cannot be written."


def reserve_space(path: Path) -> None:
    """Allocate all of a new memory-mapped file, before anything is written to the mapping.

    On a full disk, this raises OSError. A write to the mapping would kill the process instead.
    """
    with _naming_failures(path), path.open("r+b") as file:
        size = path.stat().st_size
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), 0, size)
            return
        for start in range(0, size, _BLOCK_BYTES):
            block = os.pread(file.fileno(), _BLOCK_BYTES, start)
            os.pwrite(file.fileno(), block, start)


@contextmanager
def _naming_failures(path: Path) -> Iterator[None]:
    """Raise a full disk as an OSError that names a file, whichever library was writing."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        cause = full_disk_error(error)
        if cause and cause.filename and not str(cause.filename).endswith(".partial"):
            raise
        if cause:
            raise OSError(cause.errno, cause.strerror, str(path)) from error
        # NumPy reports a short write without its reason. The draft still takes up its space.
        if type(error) is OSError and error.errno is None and is_nearly_full(path.parent):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path)) from error
        raise


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _temporary_sibling(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".{uuid.uuid4().hex[:12]}.partial")


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to. It is then flushed to disk and renamed to `path`."""
    temporary = _temporary_sibling(path)
    try:
        with _naming_failures(path):
            yield temporary
            flush_to_disk(temporary)
        temporary.replace(path)
        flush_to_disk(path.parent)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield an empty temporary folder. It is then flushed to disk and replaces `path`."""
    temporary = _temporary_sibling(path)
    replaced = _temporary_sibling(path)
    temporary.mkdir()
    try:
        with _naming_failures(path):
            yield temporary
            for item in temporary.rglob("*"):
                flush_to_disk(item)
        if path.exists():
            path.rename(replaced)
        temporary.rename(path)
        flush_to_disk(path.parent)
    finally:
        shutil.rmtree(temporary, ignore_errors=True)
        shutil.rmtree(replaced, ignore_errors=True)


def remove_temporary_files(folder: Path) -> None:
    """Remove the temporary files of killed writers. No other process may be writing in `folder`."""
    for temporary in folder.glob(".*.partial"):
        if temporary.is_dir():
            shutil.rmtree(temporary, ignore_errors=True)
        else:
            temporary.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    with atomic_file(path) as temporary:
        temporary.write_text(json.dumps(value, indent=1) + "\n", encoding="utf-8")
