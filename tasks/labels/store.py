"""A model's label store: a log of batches that only grows, and a copy of each image.

A batch holds labels, withdraws another batch, or holds the sample of an audit. Batches are numbered
in the order in which they were written, so the writers' clocks decide nothing.
"""

import gzip
import json
import posixpath
import secrets
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Literal, NamedTuple

from pixkiln.model_zoo.card import DIGEST_BYTES, check_version
from pixkiln.model_zoo.errors import InputError, suggest
from pixkiln.tasks.registry.connection import SHORT_TIMEOUT_SECONDS
from pixkiln.tasks.registry.label_run import LabelRun
from pixkiln.tasks.storage.archives import PACKED_STAMP
from pixkiln.tasks.storage.base import StoredFile

FORMAT_VERSION = 1
_BATCH_TAG_PREFIX = "pixkiln.batch."
_MAX_PACK_BYTES = 2**26
_THREADS = 8

Copy = tuple[str, int, int]
"""Where an image is stored: its pack, an uncompressed zip file, and its offset and size there."""


class Label(NamedTuple):
    """The names of the fields are stored columns."""

    sha256: str
    labels: tuple[str, ...]
    path: str
    """The image's name in its source."""
    copy: Copy
    by: str
    group: str = ""
    split: str = ""
    """The split that the source gave it, if any."""
    is_selected: bool = True
    """Whether a prediction may be why it was labelled. It then says nothing about other images."""
    sample: str = ""
    """The audit that it answers, if any."""
    ref: str = ""
    """The name of this annotation in another tool."""
    time: str = ""
    batch: str = ""


class Sampled(NamedTuple):
    """An image of an audit, and what was predicted. The names of the fields are stored columns."""

    sha256: str
    labels: tuple[str, ...]
    path: str
    copy: Copy
    decision: str
    version: str


@dataclass(frozen=True, kw_only=True)
class Batch:
    """The names of the fields are stored keys."""

    id: str
    kind: Literal["labels", "withdrawal", "sample", "tasks"]
    by: str = ""
    time: str
    source: str = ""
    """What was read. A withdrawal has the id of the batch that it withdraws."""
    multi_label: bool = False
    new_classes: Sequence[str] = ()
    """The classes that the user has declared to be new."""
    labels: Sequence[Label] = ()
    sampled: Sequence[Sampled] = ()
    """The images of an audit, or those that were pushed to Label Studio as tasks."""

    @property
    def number(self) -> int:
        return int(self.id.partition("-")[0])


class History:
    """The store at one moment. No dataclass, because Prefect would walk through every label."""

    def __init__(self, batches: Iterable[Batch] = ()) -> None:
        self.batches = sorted(batches, key=lambda batch: (batch.number, batch.time, batch.id))
        self.withdrawals = {each.source: each for each in self.batches if each.kind == "withdrawal"}
        """By the id of the batch that is withdrawn."""
        self.valid = [batch for batch in self.batches if batch.id not in self.withdrawals]

    @property
    def last_number(self) -> int:
        return self.batches[-1].number if self.batches else 0

    @property
    def labels(self) -> Iterator[Label]:
        """Every label, also the replaced and withdrawn ones, oldest first."""
        return chain.from_iterable(batch.labels for batch in self.batches)

    @property
    def valid_labels(self) -> Iterator[Label]:
        """Those that are not withdrawn."""
        return chain.from_iterable(batch.labels for batch in self.valid)

    @cached_property
    def current(self) -> dict[str, Label]:
        """Each image's latest label that is not withdrawn, by its SHA-256."""
        return {label.sha256: label for label in self.valid_labels}

    @property
    def samples(self) -> list[Batch]:
        return [batch for batch in self.valid if batch.kind == "sample"]

    def answers_to(self, sample: Batch) -> dict[str, tuple[str, ...]]:
        """The latest labels that were given to the sample itself, by SHA-256."""
        return {each.sha256: each.labels for each in self.valid_labels if each.sample == sample.id}

    @cached_property
    def images(self) -> dict[bytes, Label | Sampled]:
        """A record of each image that has a copy, by its digest."""
        sampled = chain.from_iterable(batch.sampled for batch in self.batches)
        records: Iterator[Label | Sampled] = chain(sampled, self.labels)
        return {digest_of(record.sha256): record for record in records}

    def count_since(self, number: int) -> int:
        """How many images have another label now than they had after the batch of this number."""
        earlier = (batch for batch in self.valid if batch.number <= number)
        then = {label.sha256: label.labels for batch in earlier for label in batch.labels}
        return sum(then.get(sha256) != label.labels for sha256, label in self.current.items())


class LabelStore:
    """The first request imports mlflow."""

    def __init__(self, name: str, timeout_seconds: float = SHORT_TIMEOUT_SECONDS) -> None:
        self.name = name
        self.run = LabelRun(name, timeout_seconds)

    def read(self) -> History:
        tags = self.run.tags()
        files = self._fetch({tags[key] for key in tags if key.startswith(_BATCH_TAG_PREFIX)})
        return History(map(_read_batch, files.values()))

    def files(self, digests: Set[bytes], history: History | None = None) -> dict[bytes, StoredFile]:
        """The copies of those of these images that were ever labelled or sampled."""
        images = (history or self.read()).images
        wanted = {digest: images[digest] for digest in digests if digest in images}
        packs = self._fetch({record.copy[0] for record in wanted.values()})
        files = {}
        for digest, record in wanted.items():
            pack, offset, size = record.copy
            files[digest] = StoredFile(record.path, str(packs[pack]), size, PACKED_STAMP, offset)
        return files

    def add_copies(self, images: Iterable[tuple[str, str, bytes]]) -> dict[str, Copy]:
        """Store images, each given as its SHA-256, its name and its content."""
        copies: dict[str, Copy] = {}
        remaining = iter(images)
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, "images.zip")
            for first in remaining:  # Each pass also consumes the rest of one pack's images.
                places = _write_pack(path, chain([first], remaining))
                pack = self.run.upload(path)
                copies |= {sha256: (pack, *place) for sha256, place in places.items()}
        return copies

    def append(self, batch: Batch) -> None:
        """Its images must have been stored."""
        record = {"format_version": FORMAT_VERSION, **vars(batch)}
        record["label_columns"] = Label._fields
        record["sampled_columns"] = Sampled._fields
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, "batch.json.gz")
            path.write_bytes(gzip.compress(json.dumps(record).encode(), compresslevel=1))
            self.run.set_tag(f"{_BATCH_TAG_PREFIX}{batch.id}", self.run.upload(path))

    def withdraw(self, batch_id: str, by: str) -> Batch:
        """Returns the batch. Withdrawing it again adds nothing."""
        history = self.read()
        batches = {batch.id: batch for batch in history.batches if batch.kind != "withdrawal"}
        if batch_id not in batches:
            hint = suggest(batch_id, batches) if batches else " It has no labels."
            raise InputError(f'"{self.name}" has no batch "{batch_id}".{hint}')
        if batch_id not in history.withdrawals:
            self.append(
                Batch(id=next_id(history), kind="withdrawal", by=by, time=now(), source=batch_id)
            )
        return batches[batch_id]

    def _fetch(self, references: set[str]) -> dict[str, Path]:
        self.run.protect_cache({posixpath.dirname(reference) for reference in references})
        with ThreadPoolExecutor(_THREADS) as pool:
            return dict(zip(references, pool.map(self.run.fetch, references), strict=True))


def next_id(history: History) -> str:
    """Two writers at once may get the same number. The letter keeps a spreadsheet from a date."""
    return f"{history.last_number + 1}-b{secrets.token_hex(4)}"


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def digest_of(sha256: str) -> bytes:
    """The shorter digest that manifests and models know an image by."""
    return bytes.fromhex(sha256)[:DIGEST_BYTES]


def _read_batch(path: Path) -> Batch:
    record = json.loads(gzip.decompress(path.read_bytes()))
    check_version("label store", record.pop("format_version"), FORMAT_VERSION)
    del record["label_columns"], record["sampled_columns"]
    for key, row_type in (("labels", Label), ("sampled", Sampled)):
        record[key] = [
            row_type(sha256, tuple(labels), name, tuple(copy), *others)
            for sha256, labels, name, copy, *others in record[key]
        ]
    return Batch(**record)


def _write_pack(path: Path, images: Iterator[tuple[str, str, bytes]]) -> dict[str, tuple[int, int]]:
    """Take images until the pack is full. Returns the offset and the size of each."""
    places = {}
    with path.open("wb") as file, zipfile.ZipFile(file, "w") as pack:
        for sha256, name, content in images:
            suffix = posixpath.splitext(name)[1]
            member = sha256 + (suffix if suffix[1:].isalnum() else "")
            pack.writestr(zipfile.ZipInfo(member), content)
            places[sha256] = (file.tell() - len(content), len(content))
            if file.tell() >= _MAX_PACK_BYTES:
                break
    return places
