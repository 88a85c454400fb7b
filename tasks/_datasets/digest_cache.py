"""What is known of each file while its stamp stays the same, so that it is not read again."""

import sqlite3
from collections.abc import Iterable
from pathlib import Path

from pixkiln.tasks._storage.base import StoredFile


def _place(file: StoredFile) -> bytes:
    return f"{file.location}\0{file.offset}".encode(errors="surrogatepass")


class DigestCache:
    """A file's digest and its longer side in pixels."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            self._open(path)
        except sqlite3.DatabaseError as error:
            if isinstance(error, sqlite3.OperationalError):
                raise
            path.unlink()  # Damaged, and only a cache.
            self._open(path)

    def _open(self, path: Path) -> None:
        self._database = sqlite3.connect(path, timeout=120)
        self._database.execute(
            "CREATE TABLE IF NOT EXISTS files (place PRIMARY KEY, stamp, size, digest, side) "
            "WITHOUT ROWID"
        )

    def recall(self, files: Iterable[StoredFile]) -> Iterable[tuple[bytes, int] | None]:
        query = "SELECT digest, side FROM files WHERE place = ? AND stamp = ? AND size = ?"
        with self._database as database:
            database.execute("BEGIN")  # One file lock for all the questions.
            for file in files:
                yield database.execute(query, (_place(file), file.stamp, file.size)).fetchone()

    def remember(self, facts: Iterable[tuple[StoredFile, bytes, int]]) -> None:
        rows = ((_place(file), file.stamp, file.size, digest, side) for file, digest, side in facts)
        with self._database as database:
            database.executemany("INSERT OR REPLACE INTO files VALUES (?, ?, ?, ?, ?)", rows)

    def close(self) -> None:
        self._database.close()
