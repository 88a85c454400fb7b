"""The interface that every store implements, and telling local paths from remote addresses."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO
from urllib.parse import urlsplit

from pixkiln.model_zoo.errors import InputError, PixkilnError
from pixkiln.tasks.runtime.home import expand_home

in_deployment: ContextVar[bool] = ContextVar("in_deployment", default=False)
"""Whether a deployment started this run, in which case relative paths are refused."""
RELATIVE_PATH_REMEDY = (
    "Give the whole path on the worker, such as /data/tiles. A deployment's run starts in an empty "
    "temporary folder, so a path must be absolute."
)

FolderFilter = Callable[[str], bool]
"""Takes a folder's relative path, and returns whether its files are wanted."""


def is_s3(location: str) -> bool:
    return location.startswith("s3://")


def is_url(location: str) -> bool:
    return location.startswith(("http://", "https://"))


def redact_url(location: str) -> str:
    """The URL without its password and its query, either of which may be a secret."""
    if not is_url(location):
        return location
    parts = urlsplit(location)
    host = parts.netloc.rpartition("@")[2]
    return f"{parts.scheme}://{host}{parts.path}"


def local_path(text: str) -> Path:
    """The absolute, normalized form of a path that the user gave."""
    if "://" in text:
        raise InputError(f'"{text}" is not a local path, and one is needed here.')
    path = expand_home(text)
    if not path.is_absolute() and in_deployment.get():
        raise InputError(f'"{text}" is a relative path. {RELATIVE_PATH_REMEDY}')
    return Path(os.path.normpath(path.absolute()))


def check_writable(folder: Path) -> None:
    """Raise `InputError` unless `folder` is writable, or can be created."""
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"Cannot write in {folder}: {nearest} is not a writable folder.")


@dataclass(slots=True)
class StoredFile:
    """One file as it was when it was listed."""

    name: str
    """The path inside its source, with forward slashes."""
    location: str
    """An absolute path or an s3:// URI."""
    size: int
    stamp: str
    """Changes whenever the content may have changed, like an ETag. Empty for a missing file."""
    offset: int = 0
    """Where the content starts in `location`. An unpacked archive keeps many files in one."""
    label: str | None = None
    """The class, from a source whose class names cannot be folder names, such as "T-shirt/top"."""
    refusal: str = ""
    """Why the store would not describe the file, which then has no stamp: see `find_file`."""
    inode: int = field(default=0, compare=False)
    """Tells apart two local files with the same size and times. 0 if it is not known."""


class UnreadableFileError(Exception):
    """One file cannot be read. The store and its other files may be fine."""


class RefusedError(PixkilnError):
    """A store refused a request, and its retries too. Other objects may still be readable."""


class Store(ABC):
    """A place that holds files. Every `location` is a full path or URI."""

    @abstractmethod
    def describe(self, location: str, name: str) -> StoredFile:
        """The file's size and stamp. The stamp is empty if there is no such file."""

    @abstractmethod
    def modified_at(self, location: str) -> float:
        """When the file was last written, in seconds since 1970. 0 if there is no such file."""

    @abstractmethod
    def walk(self, folder: str, enter: FolderFilter) -> Iterator[StoredFile]:
        """Yield every file under `folder`, by name. What `enter` refuses may be left out."""

    @abstractmethod
    def names_in(self, folder: str) -> list[str]:
        """The sorted names directly in `folder`, without files that are still being written."""

    @abstractmethod
    def read_file(self, file: StoredFile, max_bytes: int | None) -> bytes:
        """A listed file's content, or its first `max_bytes`. Raises `UnreadableFileError`."""

    @abstractmethod
    def open_file(self, file: StoredFile) -> IO[bytes]:
        """A seekable stream, for a file that may not fit in memory."""

    @abstractmethod
    def read(self, location: str) -> bytes | None:
        """The current content, or None if there is no such file."""

    @abstractmethod
    def download(self, location: str, path: Path) -> None:
        """Copy a file from this store to a local path."""

    @abstractmethod
    def upload(self, path: Path, location: str) -> None:
        """Copy a local file into this store, atomically."""

    @abstractmethod
    def upload_new(self, path: Path, location: str) -> bool:
        """Like `upload`, but return False if there is such a file. Locally, hold a lock for it."""

    @abstractmethod
    def extend(self, location: str, tail: IO[bytes]) -> None:
        """Add the rest of a stream to a file. If this is killed, a local file may have a part."""

    @abstractmethod
    def remove(self, folder: str, names: Iterable[str]) -> None:
        """Delete these files from `folder`. A missing file is not an error."""

    @abstractmethod
    def _draft(self, location: str) -> AbstractContextManager[Path]:
        """A temporary local path, whose content replaces `location` if the block succeeds."""

    @contextmanager
    def writing(self, location: str) -> Iterator[Path]:
        """Yield a local path to write to. Its content then replaces `location` atomically."""
        try:
            with self._draft(location) as draft:
                yield draft
        except OSError as error:
            raise PixkilnError(f"Cannot write {location}: {error.strerror or error}.") from None
