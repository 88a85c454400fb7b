"""Grouping listed files into batches, and fetching those that are in an archive or in S3."""

from collections.abc import Iterable, Iterator
from typing import TypeGuard

from pixkiln.model_zoo._images import looks_like_image
from pixkiln.tasks._config.settings import Limits
from pixkiln.tasks._datasets.filters import has_image_suffix, is_system_file, starts_like_an_image
from pixkiln.tasks._inference.decoder import EncodedImage
from pixkiln.tasks._inference.listing import ArchiveMemberReader
from pixkiln.tasks._inference.status import SkipReason
from pixkiln.tasks._storage.base import RefusedError, StoredFile, UnreadableFileError
from pixkiln.tasks._storage.paths import is_s3
from pixkiln.tasks._storage.store import read_file

BatchItem = EncodedImage | SkipReason
"""What to decode for one file, or the reason why it is skipped."""

FileBatch = list[tuple[StoredFile, BatchItem]]

PARALLEL_DOWNLOADS = 32
_MAX_BATCH_BYTES = 2**25
_SIGNATURE_BYTES = 16
_IGNORED = SkipReason("ignored", "")
_UNREADABLE_MEMBER = SkipReason(
    "error", "damaged in its archive, over limits.file_mb, or a link to nothing"
)


def batch_files(
    files: Iterable[StoredFile], batch_size: int, limits: Limits
) -> Iterator[FileBatch]:
    """Group files into batches. An archive's members are read here, since they come in order."""
    members = ArchiveMemberReader(limits)
    batch: FileBatch = []
    batch_bytes = 0
    for file in files:
        item = _batch_item(file, members, limits)
        batch.append((file, item))
        if not isinstance(item, SkipReason):
            batch_bytes += file.size
        if len(batch) >= batch_size or batch_bytes >= _MAX_BATCH_BYTES:
            yield batch
            batch = []
            batch_bytes = 0
    if batch:
        yield batch


def has_image(files: Iterable[StoredFile], limits: Limits) -> bool:
    """Whether any of the files would get a row in the output. It stops at the first that would."""
    members = ArchiveMemberReader(limits)
    for file in files:
        if _has_image_name(file) or download(_batch_item(file, members, limits)) != _IGNORED:
            return True
    return False


def _batch_item(file: StoredFile, members: ArchiveMemberReader, limits: Limits) -> BatchItem:
    has_image_name = _has_image_name(file)
    if has_image_name is False:
        return _IGNORED

    if file.size > limits.file_mb * 2**20:
        if has_image_name:
            return SkipReason("retry", f"over limits.file_mb = {limits.file_mb:g}")
        return _IGNORED

    if file.offset:  # It is a member of an archive.
        content = members.read(file)
        if not has_image_name and not looks_like_image(content or b""):
            return _IGNORED
        return _UNREADABLE_MEMBER if content is None else content

    # The first bytes of an object in S3 are checked later, by `download`, which runs in parallel.
    if has_image_name or is_s3(file.location) or starts_like_an_image(file):
        return file
    return _IGNORED


def _has_image_name(file: StoredFile) -> bool | None:
    """None if the name does not tell, so that the file's first bytes must decide."""
    if not file.name:  # The user named this very file.
        return True
    if is_system_file(file.name):
        return False
    return has_image_suffix(file.name)


def is_remote(item: BatchItem) -> TypeGuard[StoredFile]:
    return isinstance(item, StoredFile) and is_s3(item.location)


def download(item: BatchItem) -> BatchItem:
    """Replace an object in S3 with its content. Any other item is returned as it is."""
    if not is_remote(item):
        return item
    try:
        if _has_image_name(item) or looks_like_image(read_file(item, _SIGNATURE_BYTES)):
            return read_file(item)
    except UnreadableFileError as error:
        return SkipReason("retry", str(error))
    except RefusedError as error:
        return SkipReason("refused", str(error))
    return _IGNORED
