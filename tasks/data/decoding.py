"""Reading and decoding many files in helper processes, in order and with bounded memory.

Each helper imports this module, so it must stay quick to import.
"""

import hashlib
import math
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, TypeVar

import numpy as np
from numpy.typing import NDArray

from pixkiln.model_zoo.card import DIGEST_BYTES, Preprocessing
from pixkiln.model_zoo.images.decoder import ImageError, OpenedImage
from pixkiln.tasks.data.digest_cache import ImageRecord
from pixkiln.tasks.data.manifest import Reason, ReasonKind
from pixkiln.tasks.runtime.helpers import Crash, helper_pool
from pixkiln.tasks.runtime.machine import cores
from pixkiln.tasks.storage.base import RefusedError, StoredFile, UnreadableFileError, is_s3
from pixkiln.tasks.storage.store import read_file

if TYPE_CHECKING:
    from pixkiln.tasks.config.settings import Limits

T = TypeVar("T")
_MIN_S3_THREADS = 16
_MAX_PENDING_PER_THREAD = 2
_MAX_BATCH_FILES = 64
_MAX_BATCH_BYTES = 2**18
_MIN_FILES_PER_HELPER = 32
_MIN_BYTES_PER_HELPER = 2**23
_BYTES_PER_HEADER = 2**12
"""Opening a file takes about as long as decoding this much of it."""


def content_digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[:DIGEST_BYTES]


def sha256_of_image(content: bytes) -> str:
    """Raises `ImageError` unless the content can be decoded."""
    OpenedImage(content).resized(Preprocessing(size=16))
    return hashlib.sha256(content).hexdigest()


@dataclass(frozen=True, kw_only=True)
class PixelDecoder:
    """Turns a file's content into its record, and its pixels if the cache needs them."""

    preprocessing: Preprocessing
    only_measure_deep: bool
    cached_keys: NDArray[np.bytes_]
    """Sorted."""

    def __call__(self, content: bytes) -> tuple[ImageRecord, bytes | None]:
        image = OpenedImage(content, self.preprocessing.decoder_version)
        record = ImageRecord(content_digest(content), image.side, int(image.traits))
        if record.is_deep and self.measures:
            record = record._replace(spread=image.samples().spread())
        # A pack may already hold a file that was renamed, moved or copied.
        if not self.stores(record) or self.is_cached(self.key(record)):
            return record, None
        return record, image.resized(self.preprocessing).tobytes()

    @property
    def measures(self) -> bool:
        """The first decoder misreads some deep images, so its records of them are not kept."""
        return self.preprocessing.decoder_version > 1

    def stores(self, record: ImageRecord) -> bool:
        return not (self.only_measure_deep and record.is_deep)

    def key(self, record: ImageRecord) -> bytes:
        version = self.preprocessing.decoder_version
        if not record.traits or version == 1:
            return record.digest
        value_range = self.preprocessing.value_range if record.is_deep else None
        return content_digest(record.digest + repr((version, value_range)).encode())

    def is_cached(self, key: bytes) -> bool:
        keys = self.cached_keys
        position = keys.searchsorted(key) if len(keys) else 0
        # numpy drops the trailing zero bytes of an item that it returns.
        return bool(position < len(keys) and keys[position] == key.rstrip(b"\0"))


def decode_files(
    files: Sequence[StoredFile], decode: Callable[[bytes], T], limits: "Limits"
) -> Generator[T | Reason, None, None]:
    """Yield `decode(content)` for each file, or the reason why that file cannot be used.

    `decode` runs in other processes, so it and its results must be picklable.
    """
    if not files:
        return
    read = partial(_read, max_mb=limits.file_mb)
    helpers = _count_helpers(files)
    is_remote = any(is_s3(file.location) for file in files)
    with helper_pool(partial(_decode, read, decode), helpers) as map_batch:

        def decode_batch(batch: Sequence[StoredFile]) -> list[T | Reason | Crash]:
            # This process has the store's client, and a download must not hold up a helper.
            return map_batch([read(file) for file in batch] if is_remote else batch)

        threads = max(helpers, _MIN_S3_THREADS) if is_remote else helpers
        batches = _batches(files, 1 if is_remote else _MAX_BATCH_FILES)
        with ThreadPoolExecutor(threads) as pool:
            submitted = (pool.submit(decode_batch, batch) for batch in batches)
            for results in _results(submitted, _MAX_PENDING_PER_THREAD * threads):
                for result in results:
                    yield _unreadable(result.text) if isinstance(result, Crash) else result


def _read(file: StoredFile, max_mb: float) -> bytes | Reason:
    if file.size > max_mb * 2**20:
        return Reason(ReasonKind.TOO_LARGE, {"limit": max_mb})
    try:
        return read_file(file)
    except UnreadableFileError as error:
        return _unreadable(str(error))
    except RefusedError as error:
        return _unreadable(str(error).rstrip("."))


def _decode(
    read: Callable[[StoredFile], bytes | Reason],
    decode: Callable[[bytes], T],
    file: StoredFile | bytes | Reason,
) -> T | Reason:
    content = read(file) if isinstance(file, StoredFile) else file
    try:
        return content if isinstance(content, Reason) else decode(content)
    except ImageError as error:
        return _unreadable(str(error))


def _unreadable(error: str) -> Reason:
    return Reason(ReasonKind.UNREADABLE, {"error": error})


def _count_helpers(files: Sequence[StoredFile]) -> int:
    """Each must have several times as much work as it takes to start."""
    work = sum(file.size for file in files) + _BYTES_PER_HEADER * len(files)
    return math.ceil(min(cores(), work / _MIN_BYTES_PER_HELPER, len(files) / _MIN_FILES_PER_HELPER))


def _batches(files: Iterable[StoredFile], max_files: int) -> Iterator[list[StoredFile]]:
    batch: list[StoredFile] = []
    size = 0
    for file in files:
        batch.append(file)
        size += file.size
        if len(batch) == max_files or size >= _MAX_BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _results(futures: Iterable[Future[T]], max_pending: int) -> Iterator[T]:
    """Unlike `Executor.map`, this runs only a little ahead of the caller, to bound memory."""
    pending: deque[Future[T]] = deque()
    for future in futures:
        pending.append(future)
        if len(pending) > max_pending:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()
