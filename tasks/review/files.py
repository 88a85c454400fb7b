"""The files of a review's output folder, and what can be checked before any image is read."""

import hashlib
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from pixkiln.tasks.config.analysis_parameters import ReviewParameters
from pixkiln.tasks.config.settings import load_settings
from pixkiln.tasks.data.formats.fetch import check_dataset
from pixkiln.tasks.data.manifest import Entry
from pixkiln.tasks.review.findings import Review, backbone_chooser
from pixkiln.tasks.runtime.text import write_csv
from pixkiln.tasks.storage.base import RefusedError, UnreadableFileError, local_path
from pixkiln.tasks.storage.outputs import check_output, writing_output
from pixkiln.tasks.storage.store import read_file

REPORT_FILE = "review.html"
_COLUMNS = {
    "suspects.csv": ("path", "label", "suggested", "confidence", "sha256"),
    "near_duplicates.csv": ("path", "group"),
    "outliers.csv": ("path", "label", "similarity", "sha256"),
}


def check_review_output(folder: Path) -> None:
    for name in (REPORT_FILE, *_COLUMNS):
        check_output(folder / name)


def write_review(folder: Path, review: Review, html: str) -> None:
    path_of = _path_namer(review)
    suspects = [
        (path_of(entry), entry.label, suggested, round(confidence, 6), _sha256(entry))
        for entry, suggested, confidence in review.suspects
    ]
    duplicates = [
        (path_of(entry), number)
        for number, group in enumerate(review.duplicates, 1)
        for entry in group.entries
    ]
    outliers = [
        (path_of(entry), entry.label, round(value, 4), _sha256(entry))
        for entry, value in review.outliers
    ]
    tables: list[Sequence[Sequence[object]]] = [suspects, duplicates, outliers]
    for (name, columns), rows in zip(_COLUMNS.items(), tables, strict=True):
        with writing_output(folder / name) as draft:
            write_csv(draft.path, columns, rows)
    with writing_output(folder / REPORT_FILE) as draft:
        draft.path.write_text(html, encoding="utf-8")


def _sha256(entry: Entry) -> str:
    """It keeps a correction on this image. Of a file that has since changed, its start is known."""
    with suppress(UnreadableFileError, RefusedError):
        digest = hashlib.sha256(read_file(entry.file)).digest()
        if digest.startswith(entry.digest):
            return digest.hex()
    return entry.digest.hex()


def _path_namer(review: Review) -> Callable[[Entry], str]:
    """An image's path in its dataset. If an extra dataset has another of that name, its location.

    A correction would otherwise reach the wrong one.
    """
    files = {(entry.file.name, entry.digest) for entry in review.scan.entries if entry.digest}
    counts = Counter(name for name, _ in files)

    def path_of(entry: Entry) -> str:
        file = entry.file
        is_in_archive = not file.location.endswith(file.name)
        return file.name if counts[file.name] == 1 or is_in_archive else file.location

    return path_of


def check_review(params: ReviewParameters) -> None:
    check_dataset(params.dataset)
    if params.output:
        check_review_output(local_path(params.output))
    backbone_chooser(params, load_settings())
