"""Saving every row that leaves the output, whatever has become of its file.

The rows are in a `dropped` file before the output or a part loses them. A run that is killed after
that leaves the parts, so the next run finds the same rows again. To save each only once, a receipt
lists the rows of a `dropped` file until their parts are removed.
"""

import hashlib
import sqlite3
import time
import uuid
from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

from pixkiln.tasks.prediction.output import Output
from pixkiln.tasks.prediction.parts import Part, read_part, require_part, write_table
from pixkiln.tasks.prediction.rows import Row
from pixkiln.tasks.storage import store

_KEY_BYTES = 16
_COLUMNS = ", ".join(Row._fields)
_CREATE = f"""
    CREATE TABLE dropped (key PRIMARY KEY, {_COLUMNS});
    CREATE INDEX errors ON dropped (path, stamp) WHERE status != 'ok';
"""
_INSERT = f"INSERT OR IGNORE INTO dropped VALUES (?, {', '.join('?' for _ in Row._fields)})"
_DELETE = "DELETE FROM dropped WHERE key = ?"
_DELETE_ERROR = "DELETE FROM dropped WHERE path = ? AND stamp = ? AND status != 'ok'"
_SELECT_ANY = "SELECT 1 FROM dropped LIMIT 1"
_SELECT_KEYS = "SELECT key FROM dropped"
_SELECT_ROWS = f"SELECT {_COLUMNS} FROM dropped ORDER BY path, scored_at"


class DroppedRows(NamedTuple):
    total: int
    locations: tuple[str, ...]
    """Tables in the sidecar, with the output's columns. All but the last are of killed runs."""
    has_damaged_parts: bool
    """Whether some rows could not be saved, because their part cannot be read."""


def save_dropped_rows(
    output: Output, stale_parts: list[Part], parts: list[Part], attempt: str
) -> DroppedRows:
    """Save the rows that `stale_parts` have and `parts` lack."""
    receipts = _read_receipts(output)
    has_damaged_parts = False

    # The database is a temporary file, so that memory stays bounded.
    with closing(sqlite3.connect("")) as database:
        database.executescript(_CREATE)
        for part in stale_parts:
            rows = read_part(output, part)
            has_damaged_parts |= rows is None
            database.executemany(_INSERT, ((_key(part, row), *row) for row in _visible(rows or [])))
        # A stale part's rows have usually moved to new parts, so the others are seldom opened.
        for part in sorted(parts, key=lambda part: part.attempt != attempt):
            if not database.execute(_SELECT_ANY).fetchone():
                break
            kept_rows = _visible(require_part(output, part))
            database.executemany(_DELETE, ((_key(part, row),) for row in kept_rows))
            # An error is no prediction: another try at the unchanged file takes its place.
            database.executemany(_DELETE_ERROR, ((row.path, row.stamp) for row in kept_rows))
        for receipt in receipts.values():
            database.executemany(_DELETE, ((key,) for key in _keys_in(receipt)))

        receipt = b"".join(key for (key,) in database.execute(_SELECT_KEYS))
        if receipt:
            suffix = output.suffix or ".parquet"
            name = unique_name("dropped") + suffix
            location = f"{output.sidecar}/{name}"
            store.write(f"{output.receipts}/{name}.keys", receipt)
            write_table(location, suffix, map(Row._make, database.execute(_SELECT_ROWS)))
            receipts[location] = receipt
    total = sum(len(receipt) // _KEY_BYTES for receipt in receipts.values())
    return DroppedRows(total, tuple(receipts), has_damaged_parts)


def remove_receipts(output: Output) -> None:
    """Call this once the stale parts are removed."""
    store.remove(output.receipts, store.names_in(output.receipts))


def unique_name(kind: str) -> str:
    """A name for a file in the sidecar that no other run, retry or repair can choose."""
    return f"{kind}-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:8]}"


def _read_receipts(output: Output) -> dict[str, bytes]:
    """By the location of their `dropped` file. Without that file, a receipt does not count."""
    receipts = {}
    for name in store.names_in(output.receipts):
        location = f"{output.sidecar}/{name.removesuffix('.keys')}"
        if store.describe_file(location, "").stamp:
            receipts[location] = store.read(f"{output.receipts}/{name}") or b""
    return receipts


def _keys_in(receipt: bytes) -> Iterator[bytes]:
    return (receipt[start : start + _KEY_BYTES] for start in range(0, len(receipt), _KEY_BYTES))


def _key(part: Part, row: Row) -> bytes:
    """Two rows are the same if one model gave them for the same bytes at the same path."""
    fields = (part.family, row.model, str(row.status == "ok"), row.path, row.sha256 or row.stamp)
    return hashlib.sha256("\0".join(fields).encode()).digest()[:_KEY_BYTES]


def _visible(rows: list[Row]) -> list[Row]:
    return [row for row in rows if row.status != "ignored"]
