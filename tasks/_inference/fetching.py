"""From listed files to batches that a decoder can take."""

from collections.abc import Iterable, Iterator
from typing import TypeGuard

from pixkiln.model_zoo._images import looks_like_image
from pixkiln.tasks._config.settings import Limits
from pixkiln.tasks._datasets.filters import has_image_suffix, is_system_file, starts_like_an_image
from pixkiln.tasks._inference.decoder import Encoded, Fault
from pixkiln.tasks._inference.listing import member_reader
from pixkiln.tasks._storage.base import RefusedError, StoredFile, UnreadableFileError
from pixkiln.tasks._storage.paths import is_s3
from pixkiln.tasks._storage.store import read_file

Batch = list[tuple[StoredFile, Encoded | Fault]]
_IGNORED = ("ignored", "")
_PASSED_OVER = ("error", "damaged in its archive, over limits.file_mb, or a link to nothing")
_BATCH_BYTES = 2**25


def batches(files: Iterable[StoredFile], count: int, limits: Limits) -> Iterator[Batch]:
    """Each file with its content if it is in an archive, or with its fate if that is known."""
    read_member, batch, size = member_reader(limits), [], 0
    for file in files:
        by_name = not file.name or (not is_system_file(file.name) and has_image_suffix(file.name))
        item: Encoded | Fault = file
        if by_name is False:
            item = _IGNORED
        elif file.size > limits.file_mb * 2**20:
            item = ("retry", f"over limits.file_mb = {limits.file_mb:g}") if by_name else _IGNORED
        elif file.offset:
            content = read_member(file)
            item = _PASSED_OVER if content is None else content
            item = item if by_name or looks_like_image(content or b"") else _IGNORED
        elif by_name is None and not is_s3(file.location) and not starts_like_an_image(file):
            item = _IGNORED
        batch.append((file, item))
        size += 0 if isinstance(item, tuple) else file.size
        if len(batch) >= count or size >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def is_remote(item: Encoded | Fault) -> TypeGuard[StoredFile]:
    return isinstance(item, StoredFile) and is_s3(item.location)


def download(item: Encoded | Fault) -> Encoded | Fault:
    if not is_remote(item):
        return item
    try:
        unsure = item.name and not has_image_suffix(item.name)
        if unsure and not looks_like_image(read_file(item, 16)):
            return _IGNORED
        return read_file(item)
    except UnreadableFileError as error:
        return "retry", str(error)
    except RefusedError as error:
        return "refused", str(error)
