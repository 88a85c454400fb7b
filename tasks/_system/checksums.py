"""Finding damage in a cache entry, which is a folder whose files never change.

A hidden file beside the folder records each file's size, modification time and CRC-32. A large file
is read again only if its time has changed, so checking an entry costs little.
"""

import json
import zlib
from contextlib import suppress
from pathlib import Path

from pixkiln.model_zoo._atomic import write_json

_ALWAYS_READ_BYTES = 2**20
_READ_BYTES = 2**20


def checksum_file(entry: Path) -> Path:
    return entry.with_name(f".{entry.name}.checksums")


def record_checksums(entry: Path, draft: Path | None = None) -> None:
    """`draft` is the complete folder that is about to be renamed to `entry`."""
    folder = draft or entry
    records = {}
    for path in folder.rglob("*"):
        if path.is_file():
            status = path.stat()
            records[str(path.relative_to(folder))] = [
                status.st_size,
                status.st_mtime_ns,
                _crc(path),
            ]
    write_json(checksum_file(entry), records)


def is_intact(entry: Path) -> bool:
    """Whether the entry has checksums, and each of its files still matches."""
    try:
        records = json.loads(checksum_file(entry).read_bytes())
        was_touched = False
        for name, (size, modified, crc) in records.items():
            status = (entry / name).stat()
            if status.st_size != size:
                return False
            is_touched = status.st_mtime_ns != modified
            if (is_touched or size <= _ALWAYS_READ_BYTES) and _crc(entry / name) != crc:
                return False
            records[name] = [size, status.st_mtime_ns, crc]
            was_touched |= is_touched
    except (OSError, ValueError, TypeError, AttributeError):
        return False
    if was_touched:  # The cache was copied or restored. Without this, every run would read it all.
        with suppress(OSError):
            write_json(checksum_file(entry), records)
    return bool(records)


def _crc(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(_READ_BYTES):
            crc = zlib.crc32(block, crc)
    return crc
