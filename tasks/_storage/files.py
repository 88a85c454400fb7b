"""Listing and reading files, wherever they lie."""

import os
import stat
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

from pixkiln.model_zoo._errors import InputError, PixkilnError
from pixkiln.tasks._home import expand_home

in_deployment: ContextVar[bool] = ContextVar("in_deployment", default=False)
RELATIVE_PATH_REASON = (
    "A deployment's run starts in an empty temporary folder, so a path must be absolute."
)


@dataclass(slots=True)
class StoredFile:
    name: str
    """The path inside its source, with forward slashes."""
    location: str
    """An absolute path or an s3:// URI."""
    size: int
    stamp: str
    """Changes whenever the content may have. Empty if the file is missing."""
    offset: int = 0
    """Where it starts in `location`, which holds many files for an archive."""
    label: str | None = None
    """Given by a source whose class names cannot be folder names."""


class UnreadableFileError(Exception):
    """One file cannot be read, for a reason of its own."""


class RefusedError(PixkilnError):
    """A store refused one request, also when asked again. It may be so for one object alone."""


def is_s3(location: str) -> bool:
    return location.startswith("s3://")


def is_url(location: str) -> bool:
    return location.startswith(("http://", "https://"))


def local_path(text: str) -> Path:
    if "://" in text:
        raise InputError(f'"{text}" is not a local path, and one is needed here.')
    path = expand_home(text)
    if not path.is_absolute() and in_deployment.get():
        raise InputError(f'"{text}" is a relative path. {RELATIVE_PATH_REASON}')
    return Path(os.path.normpath(path.absolute()))


def check_writable(folder: Path) -> None:
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"Cannot write in {folder}: {nearest} is not a writable folder.")


def describe_file(location: str, name: str) -> StoredFile:
    if is_s3(location):
        from pixkiln.tasks._storage import s3

        return s3.describe_object(location, name)
    return _describe_local(location, name)


def _describe_local(location: str, name: str) -> StoredFile:
    try:
        found = os.stat(location)  # noqa: PTH116
    except (OSError, ValueError):
        return StoredFile(name, location, 0, "")
    if not stat.S_ISREG(found.st_mode):
        return StoredFile(name, location, 0, "")
    # The change time moves even when a copy keeps the size and the modification time.
    stamp = f"{found.st_mtime_ns:x}.{found.st_ctime_ns:x}"
    return StoredFile(name, location, found.st_size, stamp)


def list_files(location: str) -> list[StoredFile]:
    """Every file under a folder or prefix, by name."""
    return sorted(walk_files(location), key=lambda file: file.name)


def walk_files(
    location: str, enter: Callable[[str], bool] = lambda _: True
) -> Iterator[StoredFile]:
    """The same, as a stream. A folder whose name `enter` refuses may be left out."""
    if is_s3(location):
        from pixkiln.tasks._storage import s3

        return s3.walk_objects(location)
    return _walk(location.rstrip("/") + "/", "", frozenset(), enter)


def _walk(
    folder: str, prefix: str, above: frozenset[str], enter: Callable[[str], bool]
) -> Iterator[StoredFile]:
    real = os.path.realpath(folder)
    if real in above:  # A link that leads back up.
        return
    try:
        with os.scandir(folder) as entries:
            # With its slash, a folder sorts where its files do, as in a bucket.
            names = sorted(e.name + "/" if e.is_dir() else e.name for e in entries)
    except OSError as error:
        vanished = prefix and isinstance(error, FileNotFoundError)
        if vanished or prefix.startswith((".", "lost+found")) or "/." in prefix:
            return
        raise InputError(f"Cannot list {folder}: {error.strerror}.") from None
    for name in names:
        if name[-1] != "/":
            yield _describe_local(folder + name, prefix + name)
        elif enter(prefix + name[:-1]):
            yield from _walk(folder + name, prefix + name, above | {real}, enter)


def read_file(file: StoredFile, most: int | None = None) -> bytes:
    """The content, or its first `most` bytes."""
    if not file.stamp:
        raise UnreadableFileError("no such file")
    if is_s3(file.location):
        from pixkiln.tasks._storage import s3

        return s3.read_object(file, most)
    try:
        with open(file.location, "rb", buffering=0) as stream:  # noqa: PTH123
            return os.pread(stream.fileno(), min(file.size, most or file.size), file.offset)
    except OSError as error:
        raise UnreadableFileError(f"cannot be read ({error.strerror})") from None
