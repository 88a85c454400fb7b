"""The formats of label files, and choosing which of a folder's files hold its labels.

To add a format with a new suffix, write its reader and add a line to `READERS`.
"""

import posixpath
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from pixkiln.model_zoo.errors import InputError, PixkilnError
from pixkiln.tasks.data.filters import is_system_file
from pixkiln.tasks.data.formats import (
    cvat,
    datumaro,
    fiftyone,
    json_records,
    label_studio,
    parquet,
    roboflow,
    split_columns,
    spreadsheet,
    tables,
)
from pixkiln.tasks.data.formats.records import LabelFile, Labels, NoLabelsError, splits_of_paths
from pixkiln.tasks.data.manifest import NOT_ANNOTATED, Entry, ReasonKind
from pixkiln.tasks.runtime.text import format_list
from pixkiln.tasks.storage.base import RefusedError, StoredFile

_METADATA_FILES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_TOOL_FILES = (roboflow.CLASSES_FILE, "annotations.xml")
_EXPORT_FILES = (*_METADATA_FILES, *_TOOL_FILES)
"""A tool's own names for its label files. A dataset may have one in each folder."""
_JSON_EXPORT = re.compile(r"(^|/)(annotations/[^/]+|labels|samples)\.json$")
_NEVER_LABELS = re.compile(
    r"readme|licen[cs]es?\.|(sample_?)?submission|~\$|synsets\.txt", re.IGNORECASE
)
_MAX_CANDIDATES = 24

_Document = dict[str, Any]
_JSON_TOOLS: list[
    tuple[str, Callable[[_Document], bool], Callable[[LabelFile, _Document], Labels]]
] = [
    ("FiftyOne", fiftyone.is_classification, fiftyone.read_classification),
    ("FiftyOne", fiftyone.is_dataset, fiftyone.read_dataset),
    ("Datumaro", datumaro.is_native, datumaro.read_native),
    ("COCO", datumaro.is_coco, datumaro.read_coco),
]
"""For each kind of JSON object: its name, how to know it, and its reader."""


def _read_text(source: LabelFile) -> Labels:
    classes = datumaro.imagenet_classes(source)
    if classes and not (source.spec.label_column or source.spec.label_from):
        with suppress(NoLabelsError):
            return datumaro.read_imagenet_list(source, classes)
    return _read_delimited(source)


def _read_delimited(source: LabelFile) -> Labels:
    text = source.read_text()
    if text.startswith(datumaro.OPEN_IMAGES_HEADER):
        return datumaro.read_open_images(source, text)
    return tables.read_delimited(source, text)


def _read_json(source: LabelFile) -> Labels:
    document = json_records.load_document(source)
    for tool, is_its, read in _JSON_TOOLS if isinstance(document, dict) else ():
        try:
            if is_its(document):
                return read(source, document)
        except (LookupError, TypeError, AttributeError, RecursionError) as error:
            problem = f"it has no {error}" if isinstance(error, KeyError) else error
            raise InputError(
                f"{source.title} is not in {tool}'s format ({problem}). Export it again."
            ) from None
    records = json_records.records_in(source, document)
    if not label_studio.is_export(records):
        return tables.read_table(source, json_records.as_table(source, records))
    # The data of the tasks has the columns of the table that they were imported from.
    data: list[dict[str, object]] = [
        record["data"] if isinstance(record.get("data"), dict) else {} for record in records
    ]
    table = replace(json_records.as_table(source, data), unit="task")
    splits = split_columns.read_splits(source, table, (), has_labels=True)
    labels = label_studio.read_tasks(source, records, splits.splits)
    if splits.columns:
        source.findings.notes.append(f"Splits from {format_list(map(table.name, splits.columns))}.")
    return replace(labels, is_train_implied=splits.is_train_implied)


READERS: dict[str, Callable[[LabelFile], Labels]] = {
    ".csv": _read_delimited,
    ".tsv": _read_delimited,
    ".txt": _read_text,
    ".xlsx": spreadsheet.read_workbook,
    ".json": _read_json,
    ".jsonl": _read_json,
    ".ndjson": _read_json,
    ".xml": cvat.read_annotations,
    ".parquet": parquet.read_label_table,
    ".arrow": parquet.read_label_table,
}
"""The reader for each lower-case suffix. It returns a row for each image, and opens no image."""


def suffix_of(name: str) -> str:
    return posixpath.splitext(name)[1].lower()


def is_label_file(name: str) -> bool:
    return suffix_of(name) in READERS


def read_labels(source: LabelFile) -> Labels:
    return READERS[suffix_of(source.file.name)](source)


class Candidate(NamedTuple):
    source: LabelFile
    labels: Labels

    @property
    def name(self) -> str:
        return self.source.file.name

    @property
    def is_export(self) -> bool:
        return self.labels.is_export or is_export_file(self.source.file)


def is_export_file(file: StoredFile) -> bool:
    return posixpath.basename(file.name) in _EXPORT_FILES


def may_be_export(file: StoredFile) -> bool:
    return is_export_file(file) or bool(_JSON_EXPORT.search(file.name))


def is_metadata_file(file: StoredFile) -> bool:
    return posixpath.basename(file.name) in _METADATA_FILES


def may_hold_labels(file: StoredFile) -> bool:
    """By its name alone. Most other .txt, .json and .xml files are notes or settings."""
    return is_export_file(file) or suffix_of(file.name) in (".csv", ".tsv", ".xlsx")


def possible_label_files(entries: Sequence[Entry]) -> list[StoredFile]:
    """The tools' label files, and the outermost few others that are not one image's sidecar."""
    files = [entry.file for entry in entries if entry.cause and is_label_file(entry.file.name)]
    if not files:
        return []
    images = {_without_suffix(entry.file.name) for entry in entries if not entry.cause}
    files = [
        file
        for file in files
        if not is_system_file(file.name)
        and not _NEVER_LABELS.match(posixpath.basename(file.name))
        and _without_suffix(file.name) not in images
    ]
    others = [file for file in files if not is_export_file(file)]
    others.sort(key=lambda file: (not may_be_export(file), file.name.count("/")))
    return [file for file in files if is_export_file(file)] + others[:_MAX_CANDIDATES]


def read_candidates(
    sources: Sequence[LabelFile],
) -> tuple[list[Candidate], dict[str, PixkilnError]]:
    """The files that hold labels, and why the others could not be read, the likeliest first."""
    candidates = []
    errors: dict[str, PixkilnError] = {}
    for source in sorted(sources, key=_likeliest_first):
        try:
            labels = read_labels(source)
        except (InputError, RefusedError) as error:
            errors[source.file.name] = error
        else:
            if labels.rows:
                candidates.append(Candidate(source, labels))
    return sorted(candidates, key=lambda candidate: candidate.name), errors


def damaged(errors: dict[str, PixkilnError], like: str | None = None) -> list[PixkilnError]:
    """The errors of files that have more wrong with them than a lack of labels.

    With `like`, only those of files with that file's suffix, which may belong to the same export.
    """
    return [
        error
        for name, error in errors.items()
        if not isinstance(error, NoLabelsError) and (not like or suffix_of(name) == suffix_of(like))
    ]


def damaged_exports(errors: dict[str, PixkilnError]) -> list[PixkilnError]:
    """The errors of a labelling tool's own files. Anyone may call a file metadata.csv."""
    names = [name for name in errors if posixpath.basename(name) in _TOOL_FILES]
    return damaged({name: errors[name] for name in names})


def choose(candidates: Sequence[Candidate]) -> list[tuple[Candidate, str]]:
    """The label files to read, each with the split that its name gives."""
    best = min(map(_rank, candidates))
    chosen = [candidate for candidate in candidates if _rank(candidate) == best]
    stems = [_without_suffix(candidate.name) for candidate in chosen]
    splits = splits_of_paths(stems)
    pairs = [(item, splits.get(stem, "")) for item, stem in zip(chosen, stems, strict=True)]
    folders = {posixpath.dirname(stem) for stem in stems}
    if len(chosen) == 1 or (is_export_file(chosen[0].source.file) and len(folders) == len(chosen)):
        return pairs
    if all(item.labels.is_export for item in chosen) and not _share_an_image(chosen):
        return pairs
    named = [split for _, split in pairs if split]
    if "train" in named and len(set(named)) == len(named) > 1:
        return [pair for pair in pairs if pair[1]]
    raise NoLabelsError(
        f"Several files hold labels: {format_list((item.name for item in chosen), 10)}. Give one "
        "of them as the dataset, or leave the others out with --exclude."
    )


def without_blank_answers(labels: Labels) -> Labels:
    """A competition's test.csv may have a label column to fill in. Its rows are no negatives."""
    is_blank = all(row.problem and row.problem.kind is ReasonKind.NO_LABEL for row in labels.rows)
    if not is_blank:
        return labels
    return replace(labels, rows=[row._replace(problem=NOT_ANNOTATED) for row in labels.rows])


def _share_an_image(candidates: Sequence[Candidate]) -> bool:
    """The subsets of one export do not, unlike an old export and a new one."""
    seen: set[tuple[str, str, str]] = set()
    for source, labels in candidates:
        folder = posixpath.dirname(source.file.name)
        images = {(folder, labels.image_folder, row.path) for row in labels.rows}
        if images & seen:
            return True
        seen |= images
    return False


def _rank(candidate: Candidate) -> tuple[bool, bool, bool]:
    labels = candidate.labels
    return labels.is_own_output, labels.is_inferred, not candidate.is_export


def _likeliest_first(source: LabelFile) -> tuple[bool, int]:
    return not may_hold_labels(source.file), -source.file.size


def _without_suffix(name: str) -> str:
    return posixpath.splitext(name)[0]
