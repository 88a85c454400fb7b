"""Keeping a label on the image that it was given to, whatever has happened to the file since."""

import hashlib
import os
import posixpath
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

from pixkiln.model_zoo.card import DIGEST_BYTES
from pixkiln.tasks.config.settings import Limits
from pixkiln.tasks.data.digest_cache import open_digest_cache
from pixkiln.tasks.data.filters import has_image_suffix, is_system_file
from pixkiln.tasks.storage import archives
from pixkiln.tasks.storage.base import RefusedError, StoredFile, UnreadableFileError, is_s3
from pixkiln.tasks.storage.store import read_file

_THREADS = 8
_FILES_PER_STEP = 512


def digests_of(files: Sequence[StoredFile], limits: Limits) -> list[bytes]:
    """The digest of each file, or b"" if it cannot be read. One that is cached is not read."""

    def read_digest(file: StoredFile) -> bytes:
        if file.size > limits.file_mb * 2**20:
            return b""
        try:
            return hashlib.sha256(read_file(file)).digest()[:DIGEST_BYTES]
        except (UnreadableFileError, RefusedError):
            return b""

    with open_digest_cache() as cache:
        records = cache.lookup(files)
    unknown = [file for file, record in zip(files, records, strict=True) if not record]
    with ThreadPoolExecutor(_THREADS) as pool:
        fresh = pool.map(read_digest, unknown)
        return [record.digest if record else next(fresh) for record in records]


def find_by_content(
    wanted: set[bytes], files: Iterable[StoredFile], limits: Limits
) -> dict[bytes, StoredFile]:
    """The first of `files` with each digest. It takes no more of them than it needs."""
    found: dict[bytes, StoredFile] = {}
    images = _distinct_images(files)
    while len(found) < len(wanted) and (step := list(islice(images, _FILES_PER_STEP))):
        for file, digest in zip(step, digests_of(step, limits), strict=True):
            if digest in wanted:
                found.setdefault(digest, file)
    return found


def _distinct_images(files: Iterable[StoredFile]) -> Iterator[StoredFile]:
    seen = set()
    for file in files:
        place = (file.location, file.offset)
        is_image = has_image_suffix(file.name) is not False
        if file.stamp and is_image and place not in seen:
            seen.add(place)
            if not is_system_file(posixpath.basename(file.name)):
                yield file


def changed_after(table: StoredFile, files: Sequence[StoredFile]) -> list[bool]:
    """Whether each file is newer than a table that pixkiln wrote. Only local files have times."""
    # Filling the table in makes it newer, but not the labelling interface that was written with it.
    interface = posixpath.splitext(table.location)[0] + ".xml"
    written = _times(table) and (_times(StoredFile("", interface, 0, "")) or _times(table))
    if not written:
        return [False] * len(files)
    # A photo that is copied from a camera keeps its modification time, but not its change time.
    times = (_times(file) if file.stamp else None for file in files)
    return [bool(each and (each[0] > written[0] or each[1] > written[1])) for each in times]


def _times(file: StoredFile) -> tuple[int, int] | None:
    if is_s3(file.location) or archives.is_packed(file):
        return None
    try:
        status = os.stat(file.location)  # noqa: PTH116
    except (OSError, ValueError):
        return None
    return status.st_mtime_ns, status.st_ctime_ns
