"""Saving the rows that the output is about to lose, such as those of files that are gone."""

import sqlite3
import time
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import NamedTuple

from pixkiln.tasks._inference.output import Output
from pixkiln.tasks._inference.parts import Part, list_parts, read_part, require_part
from pixkiln.tasks._inference.rows import Row
from pixkiln.tasks._inference.tables import write_table

_CREATE = f"CREATE TABLE dropped ({', '.join(Row._fields)}, PRIMARY KEY (path))"
_INSERT = f"INSERT OR REPLACE INTO dropped VALUES ({', '.join('?' for _ in Row._fields)})"
_DELETE = "DELETE FROM dropped WHERE path = ?"
_SELECT_ANY = "SELECT 1 FROM dropped LIMIT 1"
_COUNT = "SELECT COUNT(*) FROM dropped"
_SELECT_ALL = "SELECT * FROM dropped ORDER BY path"


class DroppedRows(NamedTuple):
    total: int
    location: str
    """A table in the sidecar, with the output's columns."""


def save_dropped_rows(output: Output, parts: list[Part], attempt: str) -> DroppedRows | None:
    """Save the rows that the sidecar has and `parts` lack. Returns None if there are none."""
    # A part with the digest of a listed chunk has the same files, whichever model scored them.
    listed_digests = {part.chunk_digest for part in parts}
    stored_parts = list(list_parts(output))
    stale_parts = [part for part in stored_parts if part.chunk_digest not in listed_digests]

    # The database is a temporary file, so that memory stays bounded.
    with closing(sqlite3.connect("")) as database:
        database.execute(_CREATE)
        for part in stale_parts:
            database.executemany(_INSERT, _visible(read_part(output, part) or []))
        # A stale part's files have usually moved to new parts, so the others are seldom opened.
        for part in sorted(parts, key=lambda part: part.attempt != attempt):
            if not database.execute(_SELECT_ANY).fetchone():
                break
            kept_rows = _visible(require_part(output, part))
            database.executemany(_DELETE, ((row.path,) for row in kept_rows))
        database.executemany(_INSERT, _lost_to_errors(output, stored_parts, parts))

        (total,) = database.execute(_COUNT).fetchone()
        if not total:
            return None
        suffix = output.suffix or ".parquet"
        location = f"{output.sidecar}/dropped-{time.strftime('%Y%m%d')}-{attempt}{suffix}"
        write_table(location, suffix, map(Row._make, database.execute(_SELECT_ALL)))
    return DroppedRows(total, location)


def _lost_to_errors(output: Output, stored_parts: list[Part], parts: list[Part]) -> Iterator[Row]:
    """The earlier predictions of unchanged files that could not be scored again."""
    parts_by_digest = {part.chunk_digest: part for part in parts}
    for old_part in stored_parts:
        new_part = parts_by_digest.get(old_part.chunk_digest, old_part)
        if new_part == old_part:
            continue
        failed = {row.path for row in require_part(output, new_part) if row.status != "ok"}
        old_rows = read_part(output, old_part) if failed else None
        yield from (row for row in old_rows or [] if row.status == "ok" and row.path in failed)


def _visible(rows: list[Row]) -> Iterable[Row]:
    return (row for row in rows if row.status != "ignored")
