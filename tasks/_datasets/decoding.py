"""Reading and decoding many files in parallel, in order and with bounded memory."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from pixkiln.model_zoo._images import ImageError
from pixkiln.tasks._config.settings import Limits
from pixkiln.tasks._datasets.reasons import Reason, ReasonKind
from pixkiln.tasks._storage.base import RefusedError, StoredFile, UnreadableFileError
from pixkiln.tasks._storage.paths import is_s3
from pixkiln.tasks._storage.store import read_file
from pixkiln.tasks._system.cores import cores

T = TypeVar("T")
_MIN_S3_THREADS = 16
_MAX_PENDING_PER_THREAD = 4
_TINY_FILE_BYTES = 8192


def decode_files(
    files: Sequence[StoredFile], decode: Callable[[bytes], T], limits: Limits
) -> Iterator[T | Reason]:
    """Yield `decode(content)` for each file, or the reason why that file cannot be used."""

    def read_and_decode(file: StoredFile) -> T | Reason:
        if file.size > limits.file_mb * 2**20:
            return Reason(ReasonKind.TOO_LARGE, {"limit": limits.file_mb})
        try:
            return decode(read_file(file))
        except (ImageError, UnreadableFileError) as error:
            return Reason(ReasonKind.UNREADABLE, {"error": str(error)})
        except RefusedError as error:
            return Reason(ReasonKind.UNREADABLE, {"error": str(error).rstrip(".")})

    if any(is_s3(file.location) for file in files):
        return _map_in_threads(read_and_decode, files, max(cores(), _MIN_S3_THREADS))
    # Pillow releases the GIL while it decodes, but a tiny file's time is nearly all spent in
    # Python, so threads would not help.
    if sum(file.size for file in files) <= _TINY_FILE_BYTES * len(files):
        return map(read_and_decode, files)
    return _map_in_threads(read_and_decode, files, cores())


def _map_in_threads(
    function: Callable[[StoredFile], T], files: Sequence[StoredFile], threads: int
) -> Iterator[T]:
    """Like `Executor.map`, but it runs only a few files ahead of the caller, to bound memory."""
    with ThreadPoolExecutor(threads) as pool:
        pending: deque[Future[T]] = deque()
        for file in files:
            pending.append(pool.submit(function, file))
            if len(pending) > _MAX_PENDING_PER_THREAD * threads:
                yield pending.popleft().result()
        for future in pending:
            yield future.result()
