"""Finding the rows that can be reused from chunks that have changed."""

import sqlite3

from pixkiln.tasks._inference.output import Output
from pixkiln.tasks._inference.parts import Part, read_part
from pixkiln.tasks._inference.rows import Row, row_key
from pixkiln.tasks._storage.base import StoredFile

_COLUMNS = ", ".join(Row._fields)
_PLACEHOLDERS = ", ".join("?" for _ in Row._fields)
_CREATE = f"CREATE TABLE old ({_COLUMNS}, PRIMARY KEY (path, stamp))"
_INSERT_OR_REPLACE = f"INSERT OR REPLACE INTO old VALUES ({_PLACEHOLDERS})"
_INSERT_IF_ABSENT = f"INSERT OR IGNORE INTO old VALUES ({_PLACEHOLDERS})"
_SELECT = "SELECT * FROM old WHERE path = ? AND stamp = ?"


class OldRows:
    """The rows of stale parts. They are kept in a database on disk, so that memory stays bounded.

    A row of the current model is preferred. With `rescore`, no other model's row is reused.
    """

    def __init__(self, output: Output, parts: set[Part], model_key: str, *, rescore: bool) -> None:
        self._is_empty = not parts
        self._database = sqlite3.connect("")  # An empty name makes a temporary file.
        self._database.execute(_CREATE)
        for part in sorted(parts):
            rows = read_part(output, part) or []
            reusable = [row for row in rows if row.status in ("ok", "error")]
            from_this_model = [row for row in reusable if row.model == model_key]
            self._database.executemany(_INSERT_OR_REPLACE, from_this_model)
            if not rescore:
                self._database.executemany(_INSERT_IF_ABSENT, reusable)

    def find(self, file: StoredFile) -> Row | None:
        if self._is_empty:
            return None
        cells = self._database.execute(_SELECT, row_key(file)).fetchone()
        return Row(*cells) if cells else None

    def close(self) -> None:
        self._database.close()
