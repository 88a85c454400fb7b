"""Listing, reading and writing files, whether their location is a local path or an s3:// URI.

Each function hands its work to the `Store` that `store_for` picks.
"""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from functools import cache
from pathlib import Path
from typing import IO

from pixkiln.tasks._storage.base import (
    FolderFilter,
    RefusedError,
    Store,
    StoredFile,
    UnreadableFileError,
)
from pixkiln.tasks._storage.local import LocalStore
from pixkiln.tasks._storage.paths import is_s3

_LOCAL_STORE = LocalStore()


def store_for(location: str) -> Store:
    return _s3_store() if is_s3(location) else _LOCAL_STORE


@cache
def _s3_store() -> Store:
    from pixkiln.tasks._storage.s3 import S3Store  # Imports boto3.

    return S3Store()


def describe_file(location: str, name: str) -> StoredFile:
    """The file's size and stamp. The stamp is empty if there is no such file."""
    return store_for(location).describe(location, name)


def find_file(location: str, name: str) -> StoredFile:
    """Like `describe_file`, for an input: a refusal is raised only when the file is read."""
    try:
        return describe_file(location, name)
    except RefusedError as error:
        return StoredFile(name, location, 0, "", refusal=str(error))


def list_files(location: str) -> list[StoredFile]:
    """Every file under a folder or prefix, sorted by name."""
    return sorted(walk_files(location), key=lambda file: file.name)


def walk_files(location: str, enter: FolderFilter = lambda _: True) -> Iterator[StoredFile]:
    """Yield every file under a folder or prefix. A folder that `enter` refuses may be left out."""
    return store_for(location).walk(location, enter)


def names_in(folder: str) -> list[str]:
    """The sorted names directly in `folder`, without files that are still being written."""
    return store_for(folder).names_in(folder)


def read_file(file: StoredFile, max_bytes: int | None = None) -> bytes:
    """A listed file's content, or its first `max_bytes`."""
    if file.refusal:
        raise RefusedError(file.refusal)
    if not file.stamp:
        raise UnreadableFileError("no such file")
    return store_for(file.location).read_file(file, max_bytes)


def open_file(file: StoredFile) -> IO[bytes]:
    """A seekable stream that holds at most a few megabytes at a time."""
    return store_for(file.location).open_file(file)


def read(location: str) -> bytes | None:
    """The current content, or None if there is no such file."""
    return store_for(location).read(location)


def writing(location: str) -> AbstractContextManager[Path]:
    """A local path to write to. Its content then replaces `location` atomically."""
    return store_for(location).writing(location)


def write(location: str, content: bytes) -> None:
    with writing(location) as draft:
        draft.write_bytes(content)


def copy(source: str, target: str) -> None:
    """Copy one file atomically, within a store or between two."""
    source_store = store_for(source)
    if source_store is _LOCAL_STORE:
        store_for(target).upload(Path(source), target)
    else:
        with writing(target) as draft:
            source_store.download(source, draft)


def remove(folder: str, names: Iterable[str]) -> None:
    """Delete these files from `folder`. A missing file is not an error."""
    store_for(folder).remove(folder, names)
