"""The store for local paths.

Listing and reading run once for each image, so they call `os` directly: `pathlib` is slower.
"""

import os
import shutil
import stat
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO

from pixkiln.model_zoo._atomic import atomic_file
from pixkiln.model_zoo._errors import InputError
from pixkiln.tasks._storage.base import FolderFilter, Store, StoredFile, UnreadableFileError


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
