"""WebDataset: tar shards in which `KEY.jpg` has its label in `KEY.cls` or `KEY.json`."""

import json
import posixpath
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from itertools import islice
from typing import Any

from pixkiln.model_zoo.errors import InputError
from pixkiln.tasks.data.filters import has_image_suffix
from pixkiln.tasks.data.formats import json_records
from pixkiln.tasks.data.formats.records import LabelFile, Labels
from pixkiln.tasks.data.formats.tables import read_table
from pixkiln.tasks.data.manifest import NOT_ANNOTATED, Entry
from pixkiln.tasks.runtime.home import fingerprint
from pixkiln.tasks.storage import archives
from pixkiln.tasks.storage.base import StoredFile

_FIELDS = ("cls", "label", "json", "txt")
"""The suffixes of the files that may hold an image's label."""
CLASSES_FILE = "classnames.txt"
"""CLIP Benchmark's list of the names that the numbers in `cls` stand for."""
_MEMBERS_TO_PEEK = 12
_MAX_FIELD_BYTES = 2**20


def is_tar(name: str) -> bool:
    return name.lower().endswith((".tar", ".tar.gz", ".tgz"))


def is_shard(archive: LabelFile) -> bool:
    members = archives.read_members(archive.file, archive.title, archive.limits)
    with closing(members):
        names = [member.name for member in islice(members, _MEMBERS_TO_PEEK)]
    return _have_fields(names, _FIELDS)


def is_unpacked(title: str, entries: Sequence[Entry], others: Sequence[StoredFile]) -> bool:
    """Whether these files are samples. `others` are those of them that are no images.

    Only in one flat tar file do all fields count. Elsewhere, they are more often captions or boxes.
    """
    names = (entry.file.name for entry in entries)
    if any(file.name.endswith(".cls") for file in others):
        return _have_fields(list(names), ["cls"])
    is_flat = not any("/" in file.name or file.name.endswith((".csv", ".xlsx")) for file in others)
    return is_tar(title) and bool(others) and is_flat and _have_fields(list(names), _FIELDS)


def _have_fields(names: Sequence[str], fields: Iterable[str]) -> bool:
    """Whether most of the images among these files have one of the `fields`."""
    suffixes = tuple(f".{field}" for field in fields)
    keys = {_key(name) for name in names if name.endswith(suffixes)}
    found = [_key(name) in keys for name in names if has_image_suffix(name)] if keys else []
    return sum(found) * 2 > len(found)


def unpack(shard: LabelFile) -> list[StoredFile]:
    """The members, with names such as `train/0.tar/KEY.jpg`. Keys may repeat between shards."""
    file = shard.file
    key = fingerprint("shard", file.location, file.offset, file.size, file.stamp)
    folder = archives.unpack(key, lambda: archives.read_members(file, shard.title, shard.limits))
    members = archives.list_unpacked(folder)
    return [replace(member, name=f"{file.name}/{member.name}") for member in members]


def read_samples(
    root: LabelFile, files: Sequence[StoredFile], names_file: LabelFile | None
) -> Labels:
    """As a table with a column for each field, and for each key in the JSON.

    `root` stands for the whole dataset, as if it were a table in its top folder.
    """
    fields: dict[str, dict[str, Any]] = defaultdict(dict)
    for file in files:
        field = file.name.rpartition(".")[2]
        if field in _FIELDS and 0 < file.size <= _MAX_FIELD_BYTES:
            fields[_key(file.name)] |= _values(field, replace(root, file=file, title=file.name))
    images = [file.name for file in files if has_image_suffix(file.name) and _key(file.name)]
    records = [{"": name, **fields[_key(name)]} for name in images]
    classes = enumerate(names_file.read_text().strip().split("\n") if names_file else ())
    names = {str(number): name for number, name in classes} | {"-1": ""}
    for record in records:
        if "cls" in record:
            record["cls"] = names.get(record["cls"], record["cls"])
    table = json_records.as_table(root, records)
    table = replace(
        table,
        format="WebDataset",
        header=["image", *table.header[1:]],
        unit="sample",
        path_column=0,
        label_columns=[index for index, name in enumerate(table.header) if name == "cls"],
        no_label=NOT_ANNOTATED,
    )
    return read_table(root, table)


def _key(name: str) -> str:
    """The path up to the first dot in the file's name. Empty for a hidden file."""
    folder, last = posixpath.split(name)
    stem = last.partition(".")[0]
    return stem and f"{folder}/{stem}"


def _values(field: str, source: LabelFile) -> dict[str, Any]:
    text = source.read_bytes().decode("utf-8-sig", "backslashreplace").strip()
    if field != "json":
        return {field: text}
    with suppress(ValueError, RecursionError):
        value = json.loads(text)
        return (
            {key: value[key] for key in value if key} if isinstance(value, dict) else {field: value}
        )
    raise InputError(f"{source.title} is not valid JSON.")
