"""The records that the readers take and return."""

from dataclasses import dataclass, field
from typing import NamedTuple

from pixkiln.model_zoo._errors import InputError
from pixkiln.tasks._config.parameters import DatasetSelection
from pixkiln.tasks._config.settings import Limits
from pixkiln.tasks._datasets.manifest import Entry
from pixkiln.tasks._datasets.reasons import Reason
from pixkiln.tasks._storage.base import StoredFile, UnreadableFileError
from pixkiln.tasks._storage.store import read_file
from pixkiln.tasks._system.text import ENCODING_REMEDY, decode


class NoLabelsError(InputError):
    """A file is not a label file, or it is not clear which of its columns to read."""


@dataclass
class Findings:
    """What a reader understood, for the user to check."""

    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    """Reasons not to train, which `inspect` shows without stopping."""

    def add(self, other: "Findings") -> None:
        self.notes += other.notes
        self.warnings += other.warnings
        self.errors += other.errors


@dataclass(frozen=True)
class LabelFile:
    """A file that may hold labels, and how the user wants it read."""

    file: StoredFile
    title: str
    params: DatasetSelection
    limits: Limits
    multi_label_classes: frozenset[str] = frozenset()
    """The classes of the multi-label dataset that this file adds to, if it does."""
    findings: Findings = field(default_factory=Findings)

    def read_bytes(self) -> bytes:
        if self.file.size > self.limits.file_mb * 2**20:
            raise InputError(f"{self.title} is over limits.file_mb = {self.limits.file_mb:g}.")
        if self.file.stamp and not self.file.size:
            raise NoLabelsError(f"{self.title} is an empty file.")
        try:
            return read_file(self.file)
        except UnreadableFileError as error:
            raise InputError(f"Cannot read {self.title}: {error}.") from None

    def read_text(self) -> str:
        try:
            text, assumed = decode(self.read_bytes(), self.params.encoding)
        except UnicodeError as error:
            raise InputError(f"Cannot read {self.title}: {error}. {ENCODING_REMEDY}") from None
        if assumed:
            self.findings.warnings.append(
                f"{self.title} is not Unicode, and was read as {assumed}. {ENCODING_REMEDY}"
            )
        return text.replace("\0", "")


class Row(NamedTuple):
    """What a label file says about one image."""

    path: str
    labels: tuple[str, ...]
    split: str = ""
    group: str = ""
    problem: Reason | None = None
    """Why the row gives no label, or must be left out."""


@dataclass(frozen=True, kw_only=True)
class Labels:
    """The content of a label file."""

    format: str
    rows: list[Row]
    has_negatives: bool = False
    """Whether a row says that no class applies, which only a multi-label dataset can."""
    image_folder: str = ""
    """Where the format keeps its images, relative to the label file."""
    is_inferred: bool = False
    """Whether the label column was chosen by its values, and not by its heading or by the user."""
    is_own_output: bool = False
    """Whether pixkiln wrote the file, as a manifest or as predictions."""
    enclosed_paths: dict[str, int] = field(default_factory=dict)
    """Text inside a quoted cell that looks like another row's path, and the line of that cell."""


@dataclass(kw_only=True)
class Listing:
    """The files of one dataset, with their labels."""

    format: str
    entries: list[Entry]
    findings: Findings = field(default_factory=Findings)
    has_negatives: bool = False
