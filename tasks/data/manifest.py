"""The manifest: every listed file, with its label, split and status, and why it is left out."""

import gzip
import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, unique
from pathlib import Path
from typing import Any, Literal, TextIO

from pixkiln.model_zoo.card import check_version
from pixkiln.tasks.runtime.text import write_csv
from pixkiln.tasks.storage.base import StoredFile

FORMAT_VERSION = 2
"""Version 2 adds lists of labels. A single-label manifest is still written as version 1."""
MANIFEST_FILE = "manifest.jsonl.gz"
SPLITS = ("train", "val", "test")
_CSV_COLUMNS = ("path", "label", "split", "group", "status", "reason")
_MANIFEST_COLUMNS = (*_CSV_COLUMNS, "digest", "location", "size", "stamp", "offset")
_CHARACTERS_PER_BATCH = 2**16


@unique
class ReasonKind(Enum):
    """Each value is the template of the text that users see and that manifests store."""

    # Known from the listing.
    SYSTEM_FILE = "hidden or system file"
    NOT_AN_IMAGE = "not an image"
    NOT_INCLUDED = "not matched by include"
    EXCLUDED = "matched by exclude"
    OUTSIDE_SPLIT_FOLDERS = "outside train, val and test"
    OUTSIDE_CLASS_FOLDERS = "not in a class folder"
    NO_LABEL_IN_PATH = "not matched by label_from"

    # Known from a label file.
    NOT_IN_TABLE = "not in the label file"
    MARKED_IN_TABLE = "marked {status} on {place}"
    NO_PATH = "no path on {place}"
    NO_LABEL = "no label on {place}"
    ERROR_VALUE = "no label, but {value}, on {place}"
    UNCERTAIN = '"{name}" is -1, for uncertain, on {place}'
    UNTAGGED = "has no tag"
    NOT_ANNOTATED = "not labelled yet"
    ANNOTATIONS_DISAGREE = "its annotations disagree: {labels}"
    SEVERAL_FILES = "matches several files: {names}"
    CONTENT_CHANGED = "not the image that was labelled, and no file matches its sha256 column"
    CONTENT_MISSING = "gone, and no other file has its sha256"
    BAD_SHA256 = "no valid sha256 on {place}"
    DROPPED_WITHOUT_HASH = "dropped from the predictions with no sha256, so it may be another image"
    NEWER_THAN_TABLE = "changed after its table was written, so it may be another image"

    # Known from an extra dataset.
    RELABELS = "gives its label to {name}"
    LABELLED_LATER = "labelled in an extra dataset"

    # Known from reading and decoding the file.
    TOO_LARGE = "over limits.file_mb = {limit:g}"
    UNREADABLE = "{error}"

    # Known from comparing the file with the others.
    GROUP_HELD_OUT = "held out: its group is in {split}, as {name}"
    IMAGE_HELD_OUT = "held out: the same image is in {split}, as {name}"
    NEAR_DUPLICATE = "a near-duplicate is in {split}, as {name}"
    CONFLICTING_LABELS = "one image under the labels {labels}"
    DUPLICATE = "duplicate of {name}"
    SURPLUS = "a detector needs only {limit:,} images of a class"

    # Read back from a manifest, which stores only the text.
    STORED = "{text}"


_HASH_REMEDY = (
    "Put the labelled images in or below the table's folder, under any name, or delete their rows. "
    "If they were only converted or resized, or the sha256 column hashes something else, give a "
    "table with only the columns path and label."
)
_NO_HASH_REMEDY = (
    "Check those rows, and move the right ones to a table with only the columns path and label."
)
IDENTITY_REMEDIES = {
    ReasonKind.CONTENT_CHANGED: _HASH_REMEDY,
    ReasonKind.CONTENT_MISSING: _HASH_REMEDY,
    ReasonKind.BAD_SHA256: "Restore their cells in the sha256 column, or empty them.",
    ReasonKind.NEWER_THAN_TABLE: _NO_HASH_REMEDY,
    ReasonKind.DROPPED_WITHOUT_HASH: _NO_HASH_REMEDY,
}
"""What to do about a row whose file may not be the image that was labelled."""

_UNLABELLED_KINDS = (
    ReasonKind.NO_LABEL_IN_PATH,
    ReasonKind.NOT_IN_TABLE,
    ReasonKind.UNTAGGED,
    ReasonKind.NOT_ANNOTATED,
)

_CHOSEN_KINDS = (ReasonKind.NOT_INCLUDED, ReasonKind.EXCLUDED, ReasonKind.MARKED_IN_TABLE)


@dataclass(frozen=True, slots=True)
class Reason:
    """Code branches on `kind`. The text is only for people."""

    kind: ReasonKind
    details: dict[str, object] = field(default_factory=dict)
    """The values for the kind's template."""

    @property
    def text(self) -> str:
        return self.kind.value.format_map(self.details)

    @property
    def is_unlabelled(self) -> bool:
        """Whether nobody meant the image to have a label yet."""
        return self.kind in _UNLABELLED_KINDS

    @property
    def is_by_choice(self) -> bool:
        """Whether the user asked for the file to be left out."""
        return self.kind in _CHOSEN_KINDS

    @property
    def allows_negative(self) -> bool:
        """Whether, in a multi-label dataset, this only says that no class applies to the image."""
        return self.kind in (ReasonKind.NO_LABEL, ReasonKind.UNTAGGED)


# These have no details, so all entries can share them.
UNTAGGED = Reason(ReasonKind.UNTAGGED)

NOT_ANNOTATED = Reason(ReasonKind.NOT_ANNOTATED)

NOT_IN_TABLE = Reason(ReasonKind.NOT_IN_TABLE)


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
        for name, label, split, group, status, reason, digest, *file_fields in _parsed(lines):
            file = StoredFile(name, *file_fields)
            cause = Reason(ReasonKind.STORED, {"text": reason}) if reason else None
            entry = Entry(file, (), split, group, status, cause, bytes.fromhex(digest))
            if isinstance(label, list):
                entry.labels = tuple(label)
                entry.multi_label = True
            elif label:
                entry.labels = (label,)
            yield entry


def _parsed(lines: TextIO) -> Iterator[Any]:
    """A call of the parser costs more than a line does, so it gets many lines at once."""
    while batch := lines.readlines(_CHARACTERS_PER_BATCH):
        yield from json.loads(f"[{','.join(batch)}]")


def export_csv(path: Path, entries: Iterable[Entry]) -> None:
    write_csv(path, _CSV_COLUMNS, map(_csv_row, entries))


def _csv_row(entry: Entry) -> tuple[str, ...]:
    return entry.file.name, entry.label, entry.split, entry.group, entry.status, entry.reason
