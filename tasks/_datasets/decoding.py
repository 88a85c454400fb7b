"""Reading and decoding many files side by side, in order and with bounded memory."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from pixkiln.model_zoo._images import ImageError
from pixkiln.tasks._config.settings import Limits
from pixkiln.tasks._storage.base import StoredFile, UnreadableFileError
from pixkiln.tasks._storage.paths import is_s3
from pixkiln.tasks._storage.store import read_file
from pixkiln.tasks._system.cores import cores

T = TypeVar("T")
_S3_READERS = 16
_TINY_FILE_BYTES = 8192


def read_each(
    files: Sequence[StoredFile], work: Callable[[bytes], T], limits: Limits
) -> Iterator[T | str]:
    """Yield `work(content)` for each file, or the reason why that file is bad."""

    def attempt(file: StoredFile) -> T | str:
        if file.size > limits.file_mb * 2**20:
            return f"over limits.file_mb = {limits.file_mb:g}"
        try:
            return work(read_file(file))
        except (ImageError, UnreadableFileError) as error:
            return str(error)

    remote = any(is_s3(file.location) for file in files)
    # Pillow frees the GIL while it decodes, but a tiny file's time is nearly all Python.
    if not remote and sum(file.size for file in files) <= _TINY_FILE_BYTES * len(files):
        yield from map(attempt, files)
        return
    threads = max(cores(), _S3_READERS if remote else 1)
    with ThreadPoolExecutor(threads) as pool:
        waiting: deque[Future[T | str]] = deque()
        for file in files:
            waiting.append(pool.submit(attempt, file))
            if len(waiting) > 4 * threads:
                yield waiting.popleft().result()
        for future in waiting:
            yield future.result()
