"""Listing and reading files, wherever they lie."""

import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from pixkiln.model_zoo._atomic import atomic_file
from pixkiln.model_zoo._errors import InputError, PixkilnError
from pixkiln.tasks._storage.base import StoredFile, UnreadableFileError
from pixkiln.tasks._storage.paths import is_s3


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


def read(location: str) -> bytes | None:
    """None if there is no such file."""
    try:
        if is_s3(location):
            from pixkiln.tasks._storage import s3

            return s3.get_object(location)
        return Path(location).read_bytes()
    except (FileNotFoundError, NotADirectoryError, UnreadableFileError):
        return None


@contextmanager
def writing(location: str) -> Iterator[Path]:
    """Yield a local name to write to, whose content then takes the place of `location`."""
    try:
        if is_s3(location):
            from pixkiln.tasks._storage import s3

            with tempfile.TemporaryDirectory() as scratch:
                yield Path(scratch) / "draft"
                s3.upload_object(Path(scratch) / "draft", location)
        else:
            with atomic_file(Path(location)) as draft:
                yield draft
    except OSError as error:
        raise PixkilnError(f"Cannot write {location}: {error.strerror or error}.") from None


def write(location: str, content: bytes) -> None:
    with writing(location) as draft:
        draft.write_bytes(content)


def copy(source: str, target: str) -> None:
    if not is_s3(source) and not is_s3(target):
        with writing(target) as draft:
            shutil.copyfile(source, draft)
        return
    from pixkiln.tasks._storage import s3

    if is_s3(source):
        with writing(target) as draft:
            s3.download_object(source, draft)
    else:
        s3.upload_object(Path(source), target)


def names_in(folder: str) -> list[str]:
    """Without drafts, and without what lies deeper."""
    if is_s3(folder):
        from pixkiln.tasks._storage import s3

        return sorted(file.name for file in s3.walk_objects(folder, deep=False))
    return sorted(path.name for path in Path(folder).glob("[!.]*"))


def remove(folder: str, names: Iterable[str]) -> None:
    if is_s3(folder):
        from pixkiln.tasks._storage import s3

        with ThreadPoolExecutor(16) as pool:
            list(pool.map(s3.delete_object, (f"{folder}/{name}" for name in names)))
    else:
        for name in names:
            Path(folder, name).unlink(missing_ok=True)
