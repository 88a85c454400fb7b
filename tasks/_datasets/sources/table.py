"""The reader for a CSV file with a path and a label column, and optionally a group and a split.

It accepts the encodings, delimiters and title rows that spreadsheets save.
"""

import logging
import os
import posixpath
import re
import unicodedata
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from pixkiln.model_zoo._errors import InputError, suggest
from pixkiln.tasks._datasets.manifest import SPLITS, Entry
from pixkiln.tasks._datasets.reasons import Reason, ReasonKind
from pixkiln.tasks._datasets.sources.csv_records import QUOTE_REMEDY, Record, read_records
from pixkiln.tasks._datasets.sources.names import SPLIT_NAMES, label_set
from pixkiln.tasks._storage.base import StoredFile, UnreadableFileError
from pixkiln.tasks._storage.paths import is_s3
from pixkiln.tasks._storage.store import describe_file, find_file, read_file
from pixkiln.tasks._system.text import decode

log = logging.getLogger(__name__)
_HEADINGS = {
    "path": ("path", "filepath", "imagepath", "filename", "file", "image"),
    "label": ("label", "class", "category"),
    "group": ("group",),
    "split": ("split",),
    "status": ("status",),
    "reason": ("reason",),
}
"""The headings that each field may have, in order of preference."""
_DELIMITERS = ",;\t|"
_MAX_HEADER_ROW = 30
_S3_THREADS = 32
_LEFT_OUT_STATUSES = ("ignored", "skipped")
_FORMULA_ESCAPE = re.compile(r"^'(?=[=+\-@])")  # The apostrophe that `write_csv` adds.


class _Row(NamedTuple):
    line: int
    path: str
    label: str
    group: str = ""
    split: str = ""
    status: str = ""
    reason: str = ""


def read_table(location: str) -> list[Entry]:
    try:
        text = decode(read_file(describe_file(location, ""))).replace("\0", "")
    except UnreadableFileError as error:
        raise InputError(f"Cannot read {location}: {error}.") from None
    delimiter, header = _find_header(text, location)
    rows = list(_parse_rows(text, location, delimiter, header))
    if not _is_manifest(header, rows):
        rows = _without_statuses(rows, location)
    folder = posixpath.dirname(location)
    with ThreadPoolExecutor(_S3_THREADS if is_s3(location) else 1) as pool:
        files = list(pool.map(lambda row: _find_file(folder, row.path), rows))
    entries = [_make_entry(row, file, location) for row, file in zip(rows, files, strict=True)]
    return sorted(entries, key=lambda entry: entry.file.name)


def _make_entry(row: _Row, file: StoredFile, location: str) -> Entry:
    split = SPLIT_NAMES.get(row.split.lower(), "")
    if row.split and not split:
        hint = suggest(row.split, SPLITS)
        raise InputError(f'{location}, line {row.line}: "{row.split}" is not a split.{hint}')
    entry = Entry(file, label_set(row.label), split, row.group)
    if row.status in _LEFT_OUT_STATUSES:
        entry.ignore(Reason(ReasonKind.MARKED_IN_TABLE, {"status": row.status, "line": row.line}))
    elif not row.path:
        entry.skip(Reason(ReasonKind.NO_PATH, {"line": row.line}))
    elif not entry.label:
        entry.skip(Reason(ReasonKind.NO_LABEL, {"line": row.line}))
    return entry


def _is_manifest(header: Record, rows: Sequence[_Row]) -> bool:
    """Whether the status column is pixkiln's. The user may have deleted some other columns."""
    if _find_columns(header.cells).keys() == _HEADINGS.keys():
        return True
    statuses = {row.status for row in rows}
    return "used" in statuses and statuses <= {"used", *_LEFT_OUT_STATUSES, ""}


def _without_statuses(rows: list[_Row], location: str) -> list[_Row]:
    marked = sum(row.status in _LEFT_OUT_STATUSES for row in rows)
    if not marked:
        return rows
    log.warning(
        f"{location} is not a manifest from pixkiln, so its {marked} row(s) with the status "
        '"ignored" or "skipped" are used like the others. Delete a row to leave it out.'
    )
    return [row._replace(status="") for row in rows]


def _parse_rows(text: str, location: str, delimiter: str, header: Record) -> Iterator[_Row]:
    """Yield the rows below the header, without empty rows and repeats of the header."""
    columns = _find_columns(header.cells)
    for record in read_records(text, location, delimiter):
        line, last_line, cells = record
        if last_line > line:
            _check_quotes(record, location, delimiter, columns["path"])
        if line <= header.first_line:
            continue
        if any(cell.strip() for cell in cells[len(header.cells) :]):
            raise InputError(
                f"{location}, line {line} has more cells than the header. "
                f'Put a value that holds "{delimiter}" in double quotes.'
            )
        values = {field: _cell_text(cells, index) for field, index in columns.items()}
        row = _Row(line, **values)
        if cells != header.cells and (row.path or row.label):
            yield row


def _check_quotes(record: Record, location: str, delimiter: str, path_column: int) -> None:
    """A note may span lines. But if one of them names a file, two stray quotes enclose rows."""
    folder = posixpath.dirname(location)
    for line in delimiter.join(record.cells).split("\n"):
        path = _cell_text(line.split(delimiter), path_column)
        is_another_row = delimiter in line and path != _cell_text(record.cells, path_column)
        if path and is_another_row and _find_file(folder, path).stamp:
            raise InputError(
                f"{location}, line {record.first_line} opens a quote that takes in the row of "
                f"{path}. {QUOTE_REMEDY}"
            )


def _find_header(text: str, location: str) -> tuple[str, Record]:
    """The delimiter, and the first row that names a path and a label."""
    for delimiter in _DELIMITERS:
        with suppress(InputError):  # A quote may seem open only because the delimiter is wrong.
            for record in islice(read_records(text, location, delimiter), _MAX_HEADER_ROW):
                columns = _find_columns(record.cells)
                if "path" in columns and "label" in columns:
                    return delimiter, record
    raise InputError(f'{location} needs a header row with the columns "path" and "label".')


def _find_columns(header: list[str]) -> dict[str, int]:
    """The index of each field's column. Case, spaces and punctuation in a heading are ignored."""
    names = [re.sub(r"[\W_]", "", cell.lower()) for cell in header]
    columns = {}
    for field, headings in _HEADINGS.items():
        present = [heading for heading in headings if heading in names]
        if present:
            columns[field] = names.index(present[0])
    return columns


def _cell_text(cells: list[str], index: int) -> str:
    if index >= len(cells):
        return ""
    return _FORMULA_ESCAPE.sub("", cells[index].strip())


def _find_file(folder: str, path: str) -> StoredFile:
    """The file that a row names. Its accents may be in another Unicode form than the table's."""
    name = path.replace("\\", "/").removeprefix("./")
    for spelling in (name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name)):
        file = find_file(_resolve_path(folder, spelling), name)
        if file.stamp or name.isascii():
            break
    return file


def _resolve_path(folder: str, path: str) -> str:
    if is_s3(path):
        return path
    if is_s3(folder):  # A table in a bucket can never name a file on the worker.
        return "s3://" + posixpath.normpath(f"{folder.removeprefix('s3://')}/{path}")
    return os.path.normpath(posixpath.join(folder, path))
