"""The manifest: every listed file, with its label, split and status."""

import gzip
import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pixkiln.model_zoo._card import check_version
from pixkiln.tasks._datasets.reasons import Reason, ReasonKind
from pixkiln.tasks._storage.base import StoredFile
from pixkiln.tasks._storage.outputs import OutputKind, starts_with
from pixkiln.tasks._system.text import write_csv

FORMAT_VERSION = 2
"""Version 2 adds lists of labels. A single-label manifest is still written as version 1."""
MANIFEST_FILE = "manifest.jsonl.gz"
SPLITS = ("train", "val", "test")
_CSV_COLUMNS = ("path", "label", "split", "group", "status", "reason")
_MANIFEST_COLUMNS = (*_CSV_COLUMNS, "digest", "location", "size", "stamp", "offset")
_CSV_HEADER = ",".join(_CSV_COLUMNS).encode() + b"\r\n"
MANIFEST_CSV = OutputKind("a manifest", lambda path: starts_with(path, _CSV_HEADER))


@dataclass(slots=True)
class Entry:
    """One listed file."""

    file: StoredFile
    labels: tuple[str, ...] = ()
    """Sorted class names. In a single-label dataset, a used image has exactly one."""
    split: str = ""
    group: str = ""
    """Images with the same group, such as photos of one object, stay in the same split."""
    status: Literal["used", "ignored", "skipped"] = "used"
    """An ignored file was never meant as data. A skipped file was, but cannot be used."""
    cause: Reason | None = None
    """Why the file is ignored or skipped. None if it is used."""
    digest: bytes = b""
    """A hash of the file's content. Empty until the file has been decoded."""
    multi_label: bool = False
    """Whether its dataset is multi-label. A used image without labels is then a negative."""
    split_key: bytes = b""
    """If set, this decides a split that the user did not give, in place of the group or content."""

    @property
    def label(self) -> str:
        """`labels` as text: the class, or in a multi-label dataset a JSON list of the classes."""
        if self.multi_label:
            return json.dumps(self.labels, ensure_ascii=False)
        return self.labels[0] if self.labels else ""

    @property
    def reason(self) -> str:
        """`cause` as text. Empty if the file is used."""
        return self.cause.text if self.cause else ""

    @property
    def is_unlabelled(self) -> bool:
        return self.cause is not None and self.cause.is_unlabelled

    def use(self) -> None:
        self.status = "used"
        self.cause = None

    def leave_out(self, cause: Reason) -> None:
        """Ignore the file if that was meant, and otherwise skip it."""
        self.status = "ignored" if cause.is_unlabelled or cause.is_by_choice else "skipped"
        self.cause = cause

    def ignore(self, cause: Reason) -> None:
        self.status = "ignored"
        self.cause = cause

    def skip(self, cause: Reason) -> None:
        self.status = "skipped"
        self.cause = cause


def used(entries: Iterable[Entry]) -> list[Entry]:
    return [entry for entry in entries if entry.status == "used"]


def class_names(entries: Iterable[Entry]) -> set[str]:
    return {name for entry in entries for name in entry.labels}


def version_digest(entries: Iterable[Entry]) -> str:
    """Identifies a version of the dataset by content, labels and splits, but not by file names."""
    digest = hashlib.sha256()
    for entry in sorted(used(entries), key=lambda entry: entry.digest):
        digest.update(entry.digest + f"{entry.split} {entry.label!a}".encode())
    return digest.hexdigest()


def write_manifest(path: Path, entries: Sequence[Entry]) -> None:
    """Write gzipped JSON Lines: a header, and then a list of values for each entry."""
    version = FORMAT_VERSION if any(entry.multi_label for entry in entries) else 1
    header = {"format_version": version, "columns": _MANIFEST_COLUMNS}
    with gzip.open(path, "wt", compresslevel=1) as out:
        out.write(json.dumps(header) + "\n")
        for entry in entries:
            file = entry.file
            file_fields = (file.location, file.size, file.stamp, file.offset)
            label = entry.labels if entry.multi_label else entry.label
            fields = (file.name, label, entry.split, entry.group, entry.status, entry.reason)
            out.write(json.dumps([*fields, entry.digest.hex(), *file_fields]) + "\n")


def read_manifest(path: Path) -> Iterator[Entry]:
    with gzip.open(path, "rt") as lines:
        header = json.loads(next(lines))
        check_version("manifest", header["format_version"], FORMAT_VERSION)
        for line in lines:
            name, label, split, group, status, reason, digest, *file_fields = json.loads(line)
            file = StoredFile(name, *file_fields)
            cause = Reason(ReasonKind.STORED, {"text": reason}) if reason else None
            entry = Entry(file, (), split, group, status, cause, bytes.fromhex(digest))
            if isinstance(label, list):
                entry.labels = tuple(label)
                entry.multi_label = True
            elif label:
                entry.labels = (label,)
            yield entry


def export_csv(path: Path, entries: Iterable[Entry]) -> None:
    write_csv(path, _CSV_COLUMNS, map(_csv_row, entries))


def _csv_row(entry: Entry) -> tuple[str, ...]:
    return entry.file.name, entry.label, entry.split, entry.group, entry.status, entry.reason
