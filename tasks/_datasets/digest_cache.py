"""A SQLite cache of each file's digest and image size, so an unchanged file is not read again."""

import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path

from pixkiln.tasks._storage.base import StoredFile


class DigestCache:
    """A record is valid for as long as the file's stamp and size stay the same."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            self._open(path)
        except sqlite3.OperationalError:  # The database is locked, or the disk is full.
            raise
        except sqlite3.DatabaseError:  # The file is damaged. It is only a cache, so start again.
            path.unlink()
            self._open(path)

    def _open(self, path: Path) -> None:
        self._database = sqlite3.connect(path, timeout=120)
        self._database.execute(
            "CREATE TABLE IF NOT EXISTS files (place PRIMARY KEY, stamp, size, digest, side) "
            "WITHOUT ROWID"
        )

    def lookup(self, files: Iterable[StoredFile]) -> Iterator[tuple[bytes, int] | None]:
        """Yield each file's digest and longer side in pixels, or None if it is new or changed."""
        query = "SELECT digest, side FROM files WHERE place = ? AND stamp = ? AND size = ?"
        with self._database as database:
            database.execute("BEGIN")  # In one transaction, the file is locked only once.
            for file in files:
                yield database.execute(query, (_key(file), file.stamp, file.size)).fetchone()

    def update(self, records: Iterable[tuple[StoredFile, bytes, int]]) -> None:
        """Each record is a file, its digest and its longer side."""
        rows = ((_key(file), file.stamp, file.size, digest, side) for file, digest, side in records)
        with self._database as database:
            database.executemany("INSERT OR REPLACE INTO files VALUES (?, ?, ?, ?, ?)", rows)

    def close(self) -> None:
        self._database.close()


def _key(file: StoredFile) -> bytes:
    return f"{file.location}\0{file.offset}".encode(errors="surrogatepass")
