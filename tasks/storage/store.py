"""Listing, reading and writing files, whether their location is a local path or an s3:// URI.

Each function hands its work to the `Store` that `store_for` picks. The local one lists and reads
once for each image, so it calls `os` directly: `pathlib` is slower.
"""

import os
import shutil
import stat
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from functools import cache
from pathlib import Path
from typing import IO

from pixkiln.model_zoo.atomic import atomic_file
from pixkiln.model_zoo.errors import InputError, PixkilnError
from pixkiln.tasks.storage.base import (
    FolderFilter,
    RefusedError,
    Store,
    StoredFile,
    UnreadableFileError,
    is_s3,
)

_EXTEND_BYTES = 2**24  # A night's rows take one write, so that a reader hardly sees a part of them.


class LocalStore(Store):
    def describe(self, location: str, name: str) -> StoredFile:
        try:
            status = os.stat(location)  # noqa: PTH116
        except (OSError, ValueError):
            return StoredFile(name, location, 0, "")
        if not stat.S_ISREG(status.st_mode):
            return StoredFile(name, location, 0, "")
        # The change time moves even when a copy keeps the size and the modification time.
        stamp = f"{status.st_mtime_ns:x}.{status.st_ctime_ns:x}"
        return StoredFile(name, location, status.st_size, stamp, inode=status.st_ino)

    def modified_at(self, location: str) -> float:
        try:
            return os.stat(location).st_mtime_ns / 1e9  # noqa: PTH116
        except (OSError, ValueError):
            return 0.0

    def walk(self, folder: str, enter: FolderFilter) -> Iterator[StoredFile]:
        return self._walk(folder.rstrip("/") + "/", "", frozenset(), enter)

    def _walk(
        self, folder: str, prefix: str, ancestors: frozenset[str], enter: FolderFilter
    ) -> Iterator[StoredFile]:
        """`prefix` is the path of `folder` relative to where the walk began."""
        real_path = os.path.realpath(folder)
        if real_path in ancestors:  # A symbolic link to a parent folder would loop forever.
            return
        for name in _list_folder(folder, prefix):
            if name[-1] != "/":
                yield self.describe(folder + name, prefix + name)
            elif enter(prefix + name[:-1]):
                yield from self._walk(folder + name, prefix + name, ancestors | {real_path}, enter)

    def names_in(self, folder: str) -> list[str]:
        # The name of a file that is still being written starts with a dot.
        return sorted(path.name for path in Path(folder).glob("[!.]*"))

    def read_file(self, file: StoredFile, max_bytes: int | None) -> bytes:
        size = min(file.size, max_bytes) if max_bytes else file.size
        try:
            descriptor = os.open(file.location, os.O_RDONLY)
            try:
                return os.pread(descriptor, size, file.offset)
            finally:
                os.close(descriptor)
        except OSError as error:
            raise UnreadableFileError(f"cannot be read ({error.strerror})") from None

    def open_file(self, file: StoredFile) -> IO[bytes]:
        return Path(file.location).open("rb")

    def read(self, location: str) -> bytes | None:
        try:
            return Path(location).read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return None

    def download(self, location: str, path: Path) -> None:
        shutil.copyfile(location, path)

    def upload(self, path: Path, location: str) -> None:
        with self.writing(location) as draft:
            shutil.copyfile(path, draft)

    def upload_new(self, path: Path, location: str) -> bool:
        if Path(location).exists():
            return False
        self.upload(path, location)
        return True

    def extend(self, location: str, tail: IO[bytes]) -> None:
        size = Path(location).stat().st_size
        try:
            with Path(location).open("ab") as file:
                shutil.copyfileobj(tail, file, _EXTEND_BYTES)
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            with suppress(OSError):
                os.truncate(location, size)
            raise PixkilnError(f"Cannot write {location}: {error.strerror}.") from None

    def remove(self, folder: str, names: Iterable[str]) -> None:
        for name in names:
            Path(folder, name).unlink(missing_ok=True)

    def _draft(self, location: str) -> AbstractContextManager[Path]:
        return atomic_file(Path(location))


def _list_folder(folder: str, prefix: str) -> list[str]:
    """Sorted names. A subfolder's name ends in a slash, which gives the same order as S3."""
    try:
        with os.scandir(folder) as children:
            return sorted(child.name + "/" if child.is_dir() else child.name for child in children)
    except OSError as error:
        is_deleted_subfolder = prefix != "" and isinstance(error, FileNotFoundError)
        is_hidden = prefix.startswith((".", "lost+found")) or "/." in prefix
        if is_deleted_subfolder or is_hidden:
            return []
        raise InputError(f"Cannot list {folder}: {error.strerror}.") from None


_LOCAL_STORE = LocalStore()


def store_for(location: str) -> Store:
    return _s3_store() if is_s3(location) else _LOCAL_STORE


@cache
def _s3_store() -> Store:
    from pixkiln.tasks.storage.s3 import S3Store  # Imports boto3.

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


def modified_at(location: str) -> float:
    """When the file was last written, in seconds since 1970. 0 if there is no such file."""
    return store_for(location).modified_at(location)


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


def upload_new(path: Path, location: str) -> bool:
    """Copy a local file atomically, unless `location` exists. Returns whether it was copied."""
    return store_for(location).upload_new(path, location)


def extend(location: str, tail: IO[bytes]) -> None:
    """Add the rest of a stream to a file, in a time that hardly depends on the file's size."""
    store_for(location).extend(location, tail)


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
