"""Files that pixkiln itself keeps, on a disk or in a bucket. Each appears whole or not at all."""

import shutil
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from pixkiln.model_zoo._atomic import atomic_file
from pixkiln.model_zoo._errors import PixkilnError
from pixkiln.tasks._storage.files import UnreadableFileError, is_s3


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
