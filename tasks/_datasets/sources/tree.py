"""The files in a folder, an s3:// prefix or an unpacked archive, behind one interface."""

import os
import posixpath
import unicodedata
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from pixkiln.tasks._storage.base import StoredFile
from pixkiln.tasks._storage.paths import is_s3
from pixkiln.tasks._storage.store import find_file, list_files

_S3_THREADS = 32


class FileTree:
    """A folder is listed only when all of its files are asked for."""

    def __init__(self, root: str | None, files: Sequence[StoredFile] | None = None) -> None:
        """`root` is None for an archive, whose paths can never name a file on the worker."""
        self._root = root
        self._by_name = None if files is None else {file.name: file for file in files}

    def files(self) -> list[StoredFile]:
        """Every file, sorted by name."""
        if self._by_name is None:
            self._by_name = {file.name: file for file in list_files(self._root or "")}
        return list(self._by_name.values())

    def get_all(self, paths: Sequence[str]) -> list[StoredFile]:
        """The file at each path. The stamp of a missing file is empty."""
        if is_s3(self._root or "") or any(map(is_s3, paths)):
            with ThreadPoolExecutor(_S3_THREADS) as pool:
                return list(pool.map(self.get, paths))
        return [self.get(path) for path in paths]

    def get(self, path: str) -> StoredFile:
        """The file's accents may be in another Unicode form than the path's."""
        file = self._describe(path, path)
        for form in ("NFC", "NFD"):
            if not file.stamp and not path.isascii():
                file = self._describe(unicodedata.normalize(form, path), path)
        return file

    def _describe(self, path: str, name: str) -> StoredFile:
        if is_s3(path):
            return find_file(path, name)
        if self._by_name is not None:
            path = posixpath.normpath(path)
            if path in self._by_name:
                return self._by_name[path]
        if self._root is None:
            return StoredFile(name, "", 0, "")
        if is_s3(self._root):  # A table in a bucket can never name a file on the worker.
            location = "s3://" + posixpath.normpath(f"{self._root.removeprefix('s3://')}/{path}")
        else:
            location = os.path.normpath(posixpath.join(self._root, path))
        if self._by_name is not None and not path.startswith(("/", "../")):
            return StoredFile(name, location, 0, "")  # The listing would have had it.
        return find_file(location, name)
