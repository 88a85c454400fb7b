"""Splitting a listing into chunks. A chunk is the unit that is scored, stored and reused.

The boundaries and the digests must never change, or no stored part could be reused.
"""

import hashlib
import marshal
import zlib
from collections.abc import Iterable, Iterator

from pixkiln.tasks._storage.base import StoredFile

_MIN_CHUNK_FILES = 16
_MAX_CHUNK_BYTES = 2**30
_FIRST_TARGET_FILES = 64
_MAX_TARGET_FILES = 4096


def split_into_chunks(files: Iterable[StoredFile]) -> Iterator[list[StoredFile]]:
    """Boundaries depend on a hash of the file name, so adding a file changes only one chunk.

    Chunks get larger along the listing. A small job therefore has enough chunks to share among
    workers, and a large job does not have too many.
    """
    chunk = []
    chunk_bytes = 0
    files_done = 0
    target_files = _FIRST_TARGET_FILES
    for file in files:
        chunk.append(file)
        chunk_bytes += file.size
        name_hash = zlib.crc32(ascii(file.name or file.location).encode())
        is_boundary = name_hash % target_files == 0 and len(chunk) >= _MIN_CHUNK_FILES
        is_full = len(chunk) >= 4 * target_files or chunk_bytes > _MAX_CHUNK_BYTES
        if is_boundary or is_full:
            yield chunk
            files_done += len(chunk)
            chunk = []
            chunk_bytes = 0
            if files_done > 32 * target_files and target_files < _MAX_TARGET_FILES:
                target_files *= 2
    if chunk:
        yield chunk


def file_fields(file: StoredFile) -> tuple[str, str, int, str, int]:
    """What is stored of a listed file, in the order of `StoredFile`'s arguments."""
    return file.name, file.location, file.size, file.stamp, file.offset


def pack_chunk(chunk: list[StoredFile]) -> bytes:
    # Version 2 of marshal's format has no back-references, so equal chunks give equal bytes.
    return marshal.dumps(list(map(file_fields, chunk)), 2)


def unpack_chunk(packed: bytes) -> list[StoredFile]:
    return [StoredFile(*fields) for fields in marshal.loads(packed)]


def digest_chunk(packed: bytes) -> str:
    return hashlib.sha256(packed).hexdigest()[:24]
