"""Keeping a label on the image that it was given to, whatever has happened to the file since."""

import hashlib
import posixpath
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice

from pixkiln.model_zoo.card import DIGEST_BYTES
from pixkiln.model_zoo.errors import PixkilnError
from pixkiln.tasks.config.settings import Limits
from pixkiln.tasks.data.digest_cache import open_digest_cache
from pixkiln.tasks.data.filters import has_image_suffix, is_system_file
from pixkiln.tasks.data.formats.records import LIST_NAME
from pixkiln.tasks.storage.base import RefusedError, StoredFile, UnreadableFileError
from pixkiln.tasks.storage.store import describe_file, read, read_file, write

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


def keep_copies(copies: Iterable[str]) -> None:
    """Mark the lists that these copies belong to as labelled, so that they never expire."""
    matches = (LIST_NAME.search(copy) for copy in copies)
    for stem in {match.string[: match.end()] for match in matches if match}:
        with suppress(OSError, PixkilnError):  # Whoever trains may not be allowed to write there.
            if describe_file(f"{stem}.csv", "").stamp and read(f"{stem}.keep") is None:
                write(f"{stem}.keep", b"These images have labels, so pixkiln keeps them.\n")
