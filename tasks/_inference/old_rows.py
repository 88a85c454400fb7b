"""Finding the rows that can be reused from chunks that have changed.

A file whose path and stamp are unchanged keeps its row without being read. Any other file gets the
row of a vanished file with the same bytes, as after a rename, a copy in place or a `touch`.
"""

import hashlib
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

from pixkiln.tasks._config.settings import Limits
from pixkiln.tasks._inference.decoder import read_content
from pixkiln.tasks._inference.fetching import (
    PARALLEL_DOWNLOADS,
    BatchItem,
    batch_files,
    download,
    is_remote,
)
from pixkiln.tasks._inference.output import Output
from pixkiln.tasks._inference.parts import Part, read_part
from pixkiln.tasks._inference.rows import Row, row_key
from pixkiln.tasks._inference.status import SkipReason
from pixkiln.tasks._storage.base import StoredFile, UnreadableFileError
from pixkiln.tasks._storage.paths import is_s3
from pixkiln.tasks._system.progress import progress

_FILES_PER_BATCH = 256
_SMALL_FILE_BYTES = 2**18
"""Handing a smaller local file to a thread takes longer than hashing it."""
_COLUMNS = ", ".join(Row._fields)
_PLACEHOLDERS = ", ".join("?" for _ in Row._fields)
_CREATE = f"""
    CREATE TABLE old ({_COLUMNS}, PRIMARY KEY (path, stamp));
    CREATE TABLE listed (path, stamp, PRIMARY KEY (path, stamp));
    CREATE TABLE vanished ({_COLUMNS});
    CREATE INDEX by_content ON vanished (sha256, path);
    CREATE TABLE hints (hint PRIMARY KEY);
"""
_INSERT_OR_REPLACE = f"INSERT OR REPLACE INTO old VALUES ({_PLACEHOLDERS})"
_INSERT_IF_ABSENT = f"INSERT OR IGNORE INTO old VALUES ({_PLACEHOLDERS})"
_SELECT = "SELECT * FROM old WHERE path = ? AND stamp = ?"
_FILL_VANISHED = """
    INSERT INTO vanished SELECT old.* FROM old LEFT JOIN listed USING (path, stamp)
    WHERE listed.path IS NULL AND sha256 IS NOT NULL
"""


class OldRows:
    """The rows of stale parts. They are kept in a database on disk, so that memory stays bounded.

    A row of the current model is preferred. With `rescore`, no other model's row is reused.
    """

    def __init__(self, output: Output, parts: set[Part], model_key: str, *, rescore: bool) -> None:
        self._model_key = model_key
        self._database = sqlite3.connect("")  # An empty name makes a temporary file.
        self._database.executescript(_CREATE)
        for part in sorted(parts):
            rows = read_part(output, part) or []
            reusable = [row for row in rows if row.status in ("ok", "error")]
            from_this_model = [row for row in reusable if row.model == model_key]
            self._database.executemany(_INSERT_OR_REPLACE, from_this_model)
            if not rescore:
                self._database.executemany(_INSERT_IF_ABSENT, reusable)
        self._is_empty = not self._database.total_changes

    def find(self, file: StoredFile) -> Row | None:
        if self._is_empty:
            return None
        cells = self._database.execute(_SELECT, row_key(file)).fetchone()
        return Row(*cells) if cells else None

    def follow_content(self, files: Callable[[], Iterable[StoredFile]], limits: Limits) -> None:
        """Let `find` give each of the files the row of a vanished file that had the same bytes."""
        if self._is_empty or not self._find_vanished(files()):
            return
        candidates = (file for file in files() if self._may_match(file) and not self.find(file))
        with progress("Comparing", None, "files") as report:
            for count, (file, sha256) in enumerate(_hash_files(candidates, limits), 1):
                path, stamp = row_key(file)
                row = self._vanished_row(sha256, path) if sha256 else None
                if row:
                    self._database.execute(_INSERT_IF_ABSENT, row._replace(path=path, stamp=stamp))
                report(count)

    def close(self) -> None:
        self._database.close()

    def _find_vanished(self, files: Iterable[StoredFile]) -> bool:
        """Whether any row with a digest has lost its file. In a growing folder, none has."""
        database = self._database
        database.executemany("INSERT OR IGNORE INTO listed VALUES (?, ?)", map(row_key, files))
        if not database.execute(_FILL_VANISHED).rowcount:
            return False
        vanished = database.execute("SELECT path, stamp FROM vanished")
        # An ETag follows the content, and saves a download. Of a local file, only the size does.
        hints = ((stamp if is_s3(path) else _size_in(stamp),) for path, stamp in vanished)
        database.executemany("INSERT OR IGNORE INTO hints VALUES (?)", hints)
        return True

    def _may_match(self, file: StoredFile) -> bool:
        _, stamp = row_key(file)
        query = "SELECT 1 FROM hints WHERE hint IN (?, ?)"
        return bool(self._database.execute(query, (stamp, _size_in(stamp))).fetchone())

    def _vanished_row(self, sha256: str, path: str) -> Row | None:
        """Among copies of one image, each keeps the row of its own path."""
        query = "SELECT * FROM vanished WHERE sha256 = ?"
        at_path = f"{query} AND path = ? ORDER BY model = ? DESC"
        cells = (
            self._database.execute(at_path, (sha256, path, self._model_key)).fetchone()
            or self._database.execute(f"{query} LIMIT 1", (sha256,)).fetchone()
        )
        return Row(*cells) if cells else None


def _size_in(stamp: str) -> str:
    return stamp.partition(":")[0]


def _hash_files(
    files: Iterable[StoredFile], limits: Limits
) -> Iterator[tuple[StoredFile, str | None]]:
    """Yield each file with its SHA-256, or with None if it is not an image or cannot be read."""
    with ThreadPoolExecutor(PARALLEL_DOWNLOADS) as pool:
        for batch in batch_files(files, _FILES_PER_BATCH, limits):
            batch_of_files, items = zip(*batch, strict=True)
            is_slow = any(is_remote(item) or file.size > _SMALL_FILE_BYTES for file, item in batch)
            digests = pool.map(_hash, items) if is_slow else map(_hash, items)
            yield from zip(batch_of_files, digests, strict=True)


def _hash(item: BatchItem) -> str | None:
    item = download(item)
    if isinstance(item, SkipReason):
        return None
    try:
        return hashlib.sha256(read_content(item)).hexdigest()
    except UnreadableFileError:
        return None
