"""The manifest: each listed file, and what became of it."""

import gzip
import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pixkiln.model_zoo._card import check_version
from pixkiln.model_zoo._errors import InputError
from pixkiln.tasks._storage.base import StoredFile
from pixkiln.tasks._storage.paths import check_writable, local_path
from pixkiln.tasks._system.text import read_text, write_csv

FORMAT_VERSION = 1
MANIFEST_FILE = "manifest.jsonl.gz"
SPLITS = ("train", "val", "test")
_SHOWN = ("path", "label", "split", "group", "status", "reason")
_STORED = (*_SHOWN, "digest", "location", "size", "stamp", "offset")


@dataclass(slots=True)
class Entry:
    file: StoredFile
    label: str = ""
    split: str = ""
    group: str = ""
    status: Literal["used", "ignored", "skipped"] = "used"
    """Ignored files were never meant as data. Skipped ones were, and cannot be used."""
    reason: str = ""
    digest: bytes = b""

    def ignore(self, reason: str) -> None:
        self.status, self.reason = "ignored", reason

    def skip(self, reason: str) -> None:
        self.status, self.reason = "skipped", reason


def used(entries: Iterable[Entry]) -> list[Entry]:
    return [entry for entry in entries if entry.status == "used"]


def version_digest(entries: Iterable[Entry]) -> str:
    """Names the data set's version: content, labels and splits, but not file names."""
    digest = hashlib.sha256()
    for entry in sorted(used(entries), key=lambda entry: entry.digest):
        digest.update(entry.digest + f"{entry.split} {entry.label!a}".encode())
    return digest.hexdigest()


def _shown(entry: Entry) -> tuple[str, ...]:
    return entry.file.name, entry.label, entry.split, entry.group, entry.status, entry.reason


def write_manifest(path: Path, entries: Iterable[Entry]) -> None:
    with gzip.open(path, "wt", compresslevel=1) as out:
        out.write(json.dumps({"format_version": FORMAT_VERSION, "columns": _STORED}) + "\n")
        for entry in entries:
            file = entry.file
            place = file.location, file.size, file.stamp, file.offset
            out.write(json.dumps([*_shown(entry), entry.digest.hex(), *place]) + "\n")


def read_manifest(path: Path) -> Iterator[Entry]:
    with gzip.open(path, "rt") as lines:
        check_version("manifest", json.loads(next(lines))["format_version"], FORMAT_VERSION)
        for name, label, split, group, status, reason, digest, *place in map(json.loads, lines):
            file = StoredFile(name, *place)
            yield Entry(file, label, split, group, status, reason, bytes.fromhex(digest))


def export_csv(path: Path, entries: Iterable[Entry]) -> None:
    write_csv(path, _SHOWN, map(_shown, entries))


def check_csv_target(text: str) -> Path:
    """Only an earlier manifest is ever replaced; a user's table of labels is not."""
    path = local_path(text)
    check_writable(path.parent)
    if path.exists() and read_text(path).partition("\n")[0] not in ("", ",".join(_SHOWN)):
        raise InputError(f"{path} exists and is not a manifest. Choose another name.")
    return path
