"""A CSV of path, label, and optional group and split, as spreadsheets save it."""

import csv
import io
import os
import posixpath
import re
import unicodedata
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

from pixkiln.model_zoo._errors import InputError, suggest
from pixkiln.tasks._datasets.manifest import Entry
from pixkiln.tasks._datasets.sources.folders import SPLIT_NAMES, class_name
from pixkiln.tasks._storage.base import StoredFile, UnreadableFileError
from pixkiln.tasks._storage.paths import is_s3
from pixkiln.tasks._storage.store import describe_file, read_file
from pixkiln.tasks._system.text import decode

_HEADINGS = {
    "path": ("path", "filepath", "imagepath", "filename", "file", "image"),
    "label": ("label", "class", "category"),
    "group": ("group",),
    "split": ("split",),
    "status": ("status",),
}
_MOST_TITLE_ROWS = 30
_ESCAPED = re.compile(r"^'(?=[=+\-@])")


def read_table(location: str) -> list[Entry]:
    try:
        text = decode(read_file(describe_file(location, ""))).replace("\0", "")
        rows = list(_rows(text, location))
    except (UnreadableFileError, csv.Error) as error:
        raise InputError(f"Cannot read {location}: {error}.") from None
    folder = posixpath.dirname(location)
    with ThreadPoolExecutor(32 if is_s3(location) else 1) as pool:
        files = list(pool.map(lambda row: _find(folder, row[1]["path"]), rows))
    entries = []
    for (line, row), file in zip(rows, files, strict=True):
        split = row.get("split", "")
        if split and split.lower() not in SPLIT_NAMES:
            hint = suggest(split, ("train", "val", "test"))
            raise InputError(f'{location}, line {line}: "{split}" is not a split.{hint}')
        split = SPLIT_NAMES.get(split.lower(), "")
        entry = Entry(file, class_name(row["label"]), split, row.get("group", ""))
        if row.get("status") in ("ignored", "skipped"):  # A manifest from `pixkiln inspect`.
            entry.ignore(f"marked {row['status']} on line {line}")
        elif not row["path"] or not entry.label:
            entry.skip(f"no {'label' if row['path'] else 'path'} on line {line}")
        entries.append(entry)
    return sorted(entries, key=lambda entry: entry.file.name)


def _rows(text: str, location: str) -> Iterator[tuple[int, dict[str, str]]]:
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        for header in islice(reader, _MOST_TITLE_ROWS):
            names = [re.sub(r"[\W_]", "", cell.lower()) for cell in header]
            columns = {
                key: next(names.index(word) for word in words if word in names)
                for key, words in _HEADINGS.items()
                if set(words) & set(names)
            }
            if {"path", "label"} <= columns.keys():
                for cells in reader:
                    if any(cell.strip() for cell in cells[len(header) :]):
                        raise InputError(
                            f"{location}, line {reader.line_num} has more cells than the header. "
                            f'Put a value that holds "{delimiter}" in double quotes.'
                        )
                    padded = [_ESCAPED.sub("", cell.strip()) for cell in cells] + [""] * len(header)
                    row = {key: padded[column] for key, column in columns.items()}
                    if cells != header and (row["path"] or row["label"]):
                        yield reader.line_num, row
                return
    raise InputError(f'{location} needs a header row with the columns "path" and "label".')


def _find(folder: str, path: str) -> StoredFile:
    name = path.replace("\\", "/").removeprefix("./")
    for form in (name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name)):
        if is_s3(form):
            location = form
        elif is_s3(folder):  # A table in a bucket never names a file on the worker.
            location = "s3://" + posixpath.normpath(f"{folder[5:]}/{form}")
        else:
            location = os.path.normpath(posixpath.join(folder, form))
        if (file := describe_file(location, name)).stamp or name.isascii():
            break
    return file
