"""A SQLite cache of what is known of each image file, so an unchanged file is not read again."""

import hashlib
import sqlite3
import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from pixkiln.model_zoo.card import DIGEST_BYTES
from pixkiln.model_zoo.images.decoder import Traits
from pixkiln.model_zoo.images.samples import Spread
from pixkiln.tasks.runtime.home import cache
from pixkiln.tasks.storage.base import StoredFile

_RECORD = struct.Struct(f"<{DIGEST_BYTES}sIB")
_SPREAD = struct.Struct("<4d")
_CHECK_BYTES = 12
_LAYOUT = b"2"
"""Change this whenever a record's fields or their meaning change. Old records then miss."""
_NOT_DAMAGE = ("SQLITE_BUSY", "SQLITE_LOCKED", "SQLITE_FULL", "SQLITE_IOERR", "SQLITE_CANTOPEN")


class ImageRecord(NamedTuple):
    digest: bytes
    side: int
    """The longer side, in pixels."""
    traits: int
    """The bits of the decoder's `Traits`. They are 0 for an ordinary image."""
    spread: Spread | None = None
    """The values of a deep image."""

    @property
    def is_deep(self) -> bool:
        return bool(self.traits and self.traits & Traits.DEEP)


class DigestCache:
    """A record is valid for as long as the file's stamp, size and inode stay the same.

    The stamp changes when a file is replaced, but not when its folder or a link to it is.

    A damaged database is replaced by an empty one, and a damaged record counts as missing.
    """

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._path = path
        with self._replacing_if_damaged():
            self._open()

    def lookup(self, files: Sequence[StoredFile]) -> list[ImageRecord | None]:
        """Each file's record, or None if it is new or changed."""
        query = "SELECT CAST(record AS BLOB) FROM images WHERE place = ?"
        with self._replacing_if_damaged(), self._database as database:
            database.execute("BEGIN")  # In one transaction, the file is locked only once.
            rows = (database.execute(query, (_key(file),)).fetchone() for file in files)
            return [row and _unpack(file, row[0]) for file, row in zip(files, rows, strict=True)]
        return [None] * len(files)

    def update(self, records: Iterable[tuple[StoredFile, ImageRecord]]) -> None:
        rows = ((_key(file), _pack(file, record)) for file, record in records)
        with self._replacing_if_damaged(), self._database as database:
            database.executemany("INSERT OR REPLACE INTO images VALUES (?, ?)", rows)

    def close(self) -> None:
        self._database.close()

    def _open(self) -> None:
        self._database = sqlite3.connect(self._path, timeout=120)
        self._database.execute(
            "CREATE TABLE IF NOT EXISTS images (place PRIMARY KEY, record) WITHOUT ROWID"
        )

    @contextmanager
    def _replacing_if_damaged(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
            if getattr(error, "sqlite_errorname", "").startswith(_NOT_DAMAGE):
                raise
            self.close()
            for suffix in ("", "-journal", "-wal", "-shm"):
                Path(f"{self._path}{suffix}").unlink(missing_ok=True)
            self._open()


def open_digest_cache() -> closing[DigestCache]:
    return closing(DigestCache(cache() / "files.db"))


def _key(file: StoredFile) -> bytes:
    return f"{file.location}\0{file.offset}".encode(errors="surrogatepass")


def _pack(file: StoredFile, record: ImageRecord) -> bytes:
    fields = _RECORD.pack(record.digest, record.side, record.traits)
    if record.spread:
        fields += _SPREAD.pack(*record.spread)
    return fields + _check_value(file, fields)


def _unpack(file: StoredFile, packed: bytes | None) -> ImageRecord | None:
    fields = (packed or b"")[:-_CHECK_BYTES]
    if packed != fields + _check_value(file, fields):
        return None
    digest, side, traits = _RECORD.unpack_from(fields)
    has_spread = len(fields) > _RECORD.size
    spread = Spread(*_SPREAD.unpack_from(fields, _RECORD.size)) if has_spread else None
    return ImageRecord(digest, side, traits, spread)


def _check_value(file: StoredFile, fields: bytes) -> bytes:
    """Differs if the file has changed, and also if the record is damaged."""
    inode = f"\0{file.inode}" if file.inode else ""
    version = f"{file.stamp}\0{file.size}{inode}".encode(errors="surrogatepass")
    return hashlib.blake2b(version + fields, digest_size=_CHECK_BYTES, salt=_LAYOUT).digest()
