"""The history of an output that is appended to: every row, in numbered batches that never change.

A row is scored once its batch exists. The output only repeats the batches, and the parts only hold
rows on their way into one, so a run may be killed anywhere. A batch's number can be taken only
once, so two runs cannot both add the same image.

To tell whether a row is new without opening any batch, a cache holds two short keys for each row:
one of its path and stamp, and one of its path and content.
"""

import hashlib
import logging
import sqlite3
import tempfile
import zlib
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import chain
from pathlib import Path

import numpy as np

from pixkiln.model_zoo.errors import PixkilnError
from pixkiln.tasks.prediction.output import Index, Output
from pixkiln.tasks.prediction.parts import (
    DamagedTableError,
    Part,
    has_lost_parts,
    list_parts,
    read_part,
    read_predictions,
    read_row_groups,
    write_row_groups,
)
from pixkiln.tasks.prediction.rows import TEMPORARY_ERRORS, Row, row_key
from pixkiln.tasks.storage import store
from pixkiln.tasks.storage.base import StoredFile

log = logging.getLogger(__name__)

_MAX_UNSORTED_KEYS = 2**17


class _Keys:
    """A set of 64-bit numbers that takes 8 bytes for each."""

    def __init__(self, packed: bytes | memoryview = b"") -> None:
        self._sorted = np.frombuffer(packed, np.uint64)
        self._view = self._sorted.data  # Its items are plain ints, which compare faster.
        self._recent: set[int] = set()

    def __contains__(self, key: int) -> bool:
        position = bisect_left(self._view, key)
        is_sorted_in = position < len(self._view) and self._view[position] == key
        return is_sorted_in or key in self._recent

    def add(self, key: int) -> None:
        if key not in self:
            self._recent.add(key)
            if len(self._recent) >= _MAX_UNSORTED_KEYS:
                self.pack()

    def pack(self) -> memoryview:
        if self._recent:
            recent = np.array(sorted(self._recent), np.uint64)
            self._sorted = np.insert(self._sorted, self._sorted.searchsorted(recent), recent)
            self._view = self._sorted.data
            self._recent.clear()
        return self._view


class History:
    """An image, which is a path with its content, has one row. With `per_model`, one per model."""

    def __init__(self, output: Output, *, per_model: bool) -> None:
        self._output = output
        self._per_model = per_model
        self._keys_file = f"{output.history}/{'keys-per-model' if per_model else 'keys'}.bin"
        self._load()

    def has_row(self, file: StoredFile, model_key: str) -> bool:
        """Whether the file is unchanged since it got a row, and need not be read."""
        return self._key(model_key, *row_key(file)) in self._keys

    def read_batch(self, number: int) -> Iterator[list[Row]]:
        try:
            yield from read_row_groups(self._location(number))
        except DamagedTableError:
            raise _damaged_error(self._output, number) from None

    def rows(self, numbers: Iterable[int]) -> Iterator[Row]:
        return chain.from_iterable(chain.from_iterable(map(self.read_batch, numbers)))

    def add_parts(self, parts: list[Part]) -> None:
        """Add their new rows as one batch, and remove them. A damaged part is scored again."""
        if not parts:
            return
        while True:
            rows = chain.from_iterable(read_part(self._output, part) or [] for part in parts)
            if self._add_batch(filter(self._remember, rows)):
                break
            self._load()  # Another run has taken the number, maybe for the same images.
        self._save_keys()
        store.remove(self._output.parts, [part.name for part in parts])

    def adopt(self, rows: Iterator[Row]) -> None:
        """Begin with the rows of an existing output, even if several are of one image."""
        self._add_batch(rows)
        self._load()

    def _add_batch(self, rows: Iterator[Row]) -> bool:
        first_row = next(rows, None)
        if first_row is None:
            return True
        with tempfile.TemporaryDirectory() as scratch:
            draft = Path(scratch, "batch")
            write_row_groups(draft, chain([first_row], rows))
            is_added = store.upload_new(draft, self._location(self.batches))
        self.batches += is_added
        return is_added

    def _remember(self, row: Row) -> bool:
        """Add the row's keys. Returns whether it is new."""
        if row.status == "ignored":
            return False
        of_stamp = self._key(row.model, row.path, row.stamp)
        of_content = self._key(
            row.model, row.path, row.sha256 or row.stamp, str(row.status == "ok")
        )
        is_new = of_stamp not in self._keys and of_content not in self._keys
        self._keys.add(of_content)
        if row.status not in TEMPORARY_ERRORS:  # Otherwise the next run tries the file again.
            self._keys.add(of_stamp)
        return is_new

    def _key(self, model_key: str, *fields: str) -> int:
        text = "\0".join((model_key if self._per_model else "", *fields))
        return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())

    def _location(self, number: int) -> str:
        return f"{self._output.history}/{_batch_name(number)}"

    def _load(self) -> None:
        """Read the cache, and add the keys of the batches that it does not cover."""
        content = memoryview(store.read(self._keys_file) or b"")
        self.batches = len(_batch_numbers(self._output))
        covered, checksum = int.from_bytes(content[:4]), int.from_bytes(content[4:8])
        if covered > self.batches or zlib.crc32(content[8:], covered) != checksum:
            covered, content = 0, memoryview(b"")
        self._keys = _Keys(content[8:])
        for row in self.rows(range(covered, self.batches)):
            self._remember(row)
        if covered < self.batches:
            self._save_keys()

    def _save_keys(self) -> None:
        if not self.batches:
            return
        packed = self._keys.pack()
        header = self.batches.to_bytes(4) + zlib.crc32(packed, self.batches).to_bytes(4)
        with store.writing(self._keys_file) as draft, draft.open("wb") as file:
            file.writelines((header, packed))


def open_history(output: Output, *, per_model: bool) -> History:
    """The history, with all rows that earlier runs have left. An output without one gets one."""
    index = output.require_attempt(output.attempt)
    numbers = _batch_numbers(output)
    missing = set(range(max([index.appended - 1, *numbers]) + 1)).difference(numbers)
    if missing:
        if numbers and (numbers[-1] >= index.appended or index.stamps != output.published_stamps()):
            raise _damaged_error(output, min(missing))
        log.warning(f"{output.history} was damaged, so it is rebuilt from {output.location}.")
        store.remove(output.history, reversed(store.names_in(output.history)))
        index.appended = 0
        output.write_index(index)

    history = History(output, per_model=per_model)
    parts = list_parts(output)
    if not history.batches and (index.parts or output.published_stamps()):
        history.adopt(_without_repeats(_earlier_rows(output, index, parts)))
    history.add_parts(parts)
    return history


def _earlier_rows(output: Output, index: Index, parts: list[Part]) -> Iterator[Row]:
    """Those that were dropped, and then the current ones. Only the parts know a file's stamp."""
    for name in store.names_in(output.sidecar):
        if name.startswith("dropped-"):
            yield from read_predictions(f"{output.sidecar}/{name}")
    if not index.parts:  # Nothing shows that the output was made of these parts.
        parts = []
    for part in parts:
        yield from (row for row in read_part(output, part) or [] if row.status != "ignored")
    if output.published_stamps() and (not parts or has_lost_parts(output, parts, {})):
        yield from read_predictions(output.location if output.suffix else f"{output.location}/")


def _without_repeats(rows: Iterable[Row]) -> Iterator[Row]:
    """Sorted by time and then by path. Of equal rows, the one with a stamp stays."""
    columns = ", ".join(Row._fields)
    with closing(sqlite3.connect("")) as database:  # A temporary file, so memory stays bounded.
        database.execute(f"CREATE TABLE earlier (key PRIMARY KEY, {columns})")
        for row in rows:
            key = repr((row.path, row.sha256, row.scored_at, row.model_version, row.confidence))
            conflict = "REPLACE" if row.stamp else "IGNORE"
            insert = f"INSERT OR {conflict} INTO earlier VALUES (?{', ?' * len(row)})"
            database.execute(insert, (key, *row))
        in_order = database.execute(f"SELECT {columns} FROM earlier ORDER BY scored_at, path")
        yield from map(Row._make, in_order)


def _batch_name(number: int) -> str:
    return f"{number:06}.parquet"


def _batch_numbers(output: Output) -> list[int]:
    stems = (name.removesuffix(".parquet") for name in store.names_in(output.history))
    return sorted(int(stem) for stem in stems if stem.isdecimal())


def _damaged_error(output: Output, number: int) -> PixkilnError:
    return PixkilnError(
        f"{output.history}/{_batch_name(number)} is missing or damaged. Restore it from a backup, "
        f"or delete {output.history}, which the next run rebuilds from the output's rows."
    )
