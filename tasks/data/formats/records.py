"""The records that the readers take and return, and the names of their classes and splits."""

import posixpath
import re
import sys
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import lru_cache
from os.path import commonprefix
from typing import NamedTuple

from pixkiln.model_zoo.card import DIGEST_BYTES
from pixkiln.model_zoo.errors import InputError
from pixkiln.tasks.config.settings import Limits
from pixkiln.tasks.config.specs import DatasetSpec
from pixkiln.tasks.data.manifest import Entry, Reason, ReasonKind
from pixkiln.tasks.runtime.text import ENCODING_REMEDY, decode
from pixkiln.tasks.storage.base import StoredFile, UnreadableFileError
from pixkiln.tasks.storage.store import read_file

SPLIT_NAMES = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}
"""The split that each lower-case name stands for."""
ALL_SPLIT_NAMES = SPLIT_NAMES | {
    "dev": "val",
    "eval": "test",
    "evaluation": "test",
    "holdout": "test",
    "heldout": "test",
}
"""The further names have other uses too, so a folder or a file needs a "train" beside it."""
_CELL_NAMES = ALL_SPLIT_NAMES | {"validate": "val", "publictest": "val", "privatetest": "test"}

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W\d_]+")
_FILLER = re.compile(
    r"(sets?|data|split|images?|imgs?|photos|files|labels?|annotations?|meta|classes|partial|of)*"
)

NO_SPLIT = "unused"
"""The split of a row that a table with a column for each split puts in none of them."""
_SHA256 = re.compile(r"(?:sha256[:=])?((?:[0-9a-f]{2}){16,32})", re.IGNORECASE)
LIST_NAME = re.compile(r"to-label-(?P<day>\d{8})-[0-9a-f]{8}")
"""What the files of one list of images to label, and its folder of copies, are named after."""


def class_name(text: str) -> str:
    """Valid Unicode in NFC form, so that accents compare equal whichever system wrote them."""
    valid = text.encode(errors="backslashreplace").decode()
    return sys.intern(unicodedata.normalize("NFC", valid))  # All entries share one string.


@lru_cache(maxsize=2**16)
def label_set(*names: str) -> tuple[str, ...]:
    """The value of `Entry.labels` for these names. Empty names are dropped."""
    return tuple(sorted({class_name(name) for name in names if name}))


def splits_among(names: Iterable[str]) -> dict[str, str]:
    """The split of each name that stands for one.

    "training_set" and "test1" always do. "seg_train" does only beside "seg_test", so that a class
    such as "train_station" is not taken for a split.
    """
    splits_by_rest: dict[str, dict[str, str]] = defaultdict(dict)
    usual = set()
    for name in names:
        words = [word.lower().removesuffix("set") for word in _WORD.findall(name)]
        split_words = [word for word in words if word in SPLIT_NAMES]
        if split_words:
            usual.add(name)
        else:
            split_words = [word for word in words if word in ALL_SPLIT_NAMES]
        if len(split_words) == 1:
            words.remove(split_words[0])
            splits_by_rest["".join(words)][name] = ALL_SPLIT_NAMES[split_words[0]]
    found = {}
    for rest, splits in splits_by_rest.items():
        is_a_pair = "train" in splits.values() and len(set(splits.values())) > 1
        if is_a_pair or _FILLER.fullmatch(rest):
            found.update(splits)
    has_train = "train" in found.values()
    return {name: split for name, split in found.items() if has_train or name in usual}


@lru_cache(maxsize=1024)
def split_named(text: str) -> str:
    """The split that a table's cell or a tool's subset names. Empty if it names none."""
    letters = re.sub(r"[\W_]", "", text.lower())
    return _CELL_NAMES.get(letters.removesuffix("set")) or splits_among([text]).get(text, "")


def splits_of_paths(paths: Collection[str]) -> dict[str, str]:
    """The split of each path that has one, judged by the first name in which the paths differ."""
    parts = {path: path.split("/") for path in paths}
    for depth in range(min(map(len, parts.values()), default=0)):
        names = {path_parts[depth] for path_parts in parts.values()}
        if len(names) > 1:
            splits = splits_among(names)
            return {
                path: splits[parts[path][depth]] for path in paths if parts[path][depth] in splits
            }
    return {}


def splits_in_paths(folders: Collection[str], classes: Collection[str] = ()) -> dict[str, str]:
    """The split of each folder that lies in a split's folder, at any depth. It takes two splits.

    What all the paths start with does not count, and neither does the name of one of the `classes`.
    """
    parts = {folder: folder.split("/") for folder in folders}
    shared = len(commonprefix(list(parts.values())))  # noqa: RUF071  These are lists of names.
    names = {name for folder_parts in parts.values() for name in folder_parts[shared:]}
    splits = splits_among(names - set(classes))
    found = {}
    for folder, folder_parts in parts.items():
        outermost = next((name for name in folder_parts[shared:] if name in splits), None)
        if outermost:
            found[folder] = splits[outermost]
    return found if len(set(found.values())) > 1 else {}


def split_in(path: str) -> str:
    """The split that the innermost such name in a path stands for. Empty if there is none."""
    for name in reversed(path.split("/")):
        splits = splits_among([name])
        if splits:
            return splits[name]
    return ""


class NoLabelsError(InputError):
    """A file is not a label file, or it is not clear which of its columns to read."""


@dataclass
class Findings:
    """What a reader understood, for the user to check."""

    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    """Reasons not to train, which `inspect` shows without stopping."""
    questions: list[str] = field(default_factory=list)
    """What the user must say before the dataset can be read. Each gives its possible answers."""
    has_split_column: bool = False
    """Whether a table has the column that `split_column` names."""

    def add(self, other: "Findings") -> None:
        self.notes += other.notes
        self.warnings += other.warnings
        self.errors += other.errors
        self.questions += other.questions
        self.has_split_column |= other.has_split_column


@dataclass(frozen=True)
class LabelFile:
    """A file that may hold labels, and how the user wants it read."""

    file: StoredFile
    title: str
    spec: DatasetSpec
    limits: Limits
    multi_label_classes: frozenset[str] = frozenset()
    """The classes of the multi-label dataset that this file adds to, if it does."""
    is_extra: bool = False
    """Whether the file belongs to an extra dataset."""
    find: Callable[[str], StoredFile] | None = None
    """Gives the dataset's file of a name."""
    findings: Findings = field(default_factory=Findings)

    def beside(self, name: str) -> "LabelFile | None":
        """The file of this name in the same folder, if there is one."""
        name = posixpath.join(posixpath.dirname(self.file.name), name)
        file = self.find(name) if self.find else None
        return replace(self, file=file, title=name) if file and file.stamp and file.size else None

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
            text, assumed = decode(self.read_bytes(), self.spec.encoding)
        except UnicodeError as error:
            raise InputError(f"Cannot read {self.title}: {error}. {ENCODING_REMEDY}") from None
        if assumed:
            self.findings.warnings.append(
                f"{self.title} is not Unicode, and was read as {assumed}. {ENCODING_REMEDY}"
            )
        return text.replace("\0", "")


class Origin(Enum):
    """What wrote a label file's rows, as far as that tells how to check their images."""

    USER = auto()
    LABEL_STUDIO = auto()
    """An export, unless its tasks have pixkiln's hashes. They may still be from release 0.2."""
    TO_LABEL = auto()
    PREDICTIONS = auto()
    REVIEW = auto()
    SAMPLE = auto()
    """The table of an audit, which shows no prediction."""


class Row(NamedTuple):
    """What a label file says about one image."""

    path: str
    labels: tuple[str, ...]
    split: str = ""
    group: str = ""
    problem: Reason | None = None
    """Why the row gives no label, or must be left out."""
    digest: bytes = b""
    """That of the image that was labelled, if known. The label is never put on other bytes."""
    copy: str = ""
    """Another path at which that image may be."""
    bad_hash: Reason | None = None
    """Set if the row has a hash that is not valid."""
    is_ground_truth: bool = False
    """Whether Label Studio marks the annotation as the right one."""

    # These help to check a row of pixkiln's that has no hash.
    confidence: float | None = None
    version: str = ""
    """That of the model that gave `confidence`."""
    labelled_at: float | None = None
    is_from_list: bool = False
    """Whether Label Studio says that the task was imported from a list of pixkiln's."""

    def checked(self, place: str, sha256: str, copy: str) -> "Row":
        """The row with its image's digest, or with the problem that its hash or its split has."""
        if self.split == NO_SPLIT:
            details: dict[str, object] = {"status": NO_SPLIT, "place": place}
            return self._replace(split="", problem=Reason(ReasonKind.MARKED_IN_TABLE, details))
        match = _SHA256.fullmatch(sha256)
        if match:
            return self._replace(digest=bytes.fromhex(match[1])[:DIGEST_BYTES], copy=copy)
        if sha256 and self.may_be_used:
            return self._replace(bad_hash=Reason(ReasonKind.BAD_SHA256, {"place": place}))
        return self

    @property
    def may_be_used(self) -> bool:
        return self.problem is None or self.problem.allows_negative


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
    is_export: bool = False
    """Whether it is a file of a tool's export. All of those are read, whatever their names."""
    is_own_output: bool = False
    """Whether pixkiln wrote the file, as a manifest or as predictions."""
    origin: Origin = Origin.USER
    is_train_implied: bool = False
    """Whether a row's "train" only says that its column does not hold it out, as a test/ may."""
    enclosed_paths: dict[str, int] = field(default_factory=dict)
    """Text inside a quoted cell that looks like another row's path, and the line of that cell."""

    def split_of(self, row: Row, named: str) -> str:
        """`named` is the split that the row's file or sheet is named after, if any."""
        is_overruled = named == "test" and self.is_train_implied
        return named if is_overruled else row.split or named


@dataclass(kw_only=True)
class Listing:
    """The files of one dataset, with their labels."""

    format: str
    entries: list[Entry]
    findings: Findings = field(default_factory=Findings)
    has_negatives: bool = False
    has_copies: bool = False
    """Whether its images may be copies, whose paths repeat all the folders above the originals."""
    has_inner_paths: bool = False
    """Whether its images' names end in paths that they had before they were put in a shard."""
    label_files: list[str] = field(default_factory=list)
    """The names of a folder's files that gave labels or splits."""
    origin: Origin = Origin.USER
    is_selected: bool = False
    """Whether a model's doubt chose its images. A list from release 0.2, which has no hashes, does
    not count: its unfinished jobs and its schedules depend on the splits that it gave then."""


def place_of(entry: Entry) -> tuple[str, int]:
    """The same for two entries of one file, under whatever names."""
    return entry.file.location, entry.file.offset
