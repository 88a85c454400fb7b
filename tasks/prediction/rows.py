"""The row that each listed file gets, and the result of a prediction run."""

import json
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from pixkiln.model_zoo.card import Decision
from pixkiln.tasks.storage.base import StoredFile

Status = Literal["ok", "error", "retry", "refused", "ignored"]
TEMPORARY_ERRORS = ("retry", "refused")
"""After these, the next run tries the file again."""

COLUMNS = (
    *("path", "label", "confidence", "top_k", "model_version", "status", "error"),
    *("decision", "labels", "sha256", "scored_at"),
)
"""The columns that users see."""


@dataclass(frozen=True)
class SkipReason:
    """Why a file is not scored. The fields become the `status` and `error` of its row."""

    status: Status
    error: str


class Decoded(NamedTuple):
    pixels: bytes | SkipReason
    """RGB pixels at the model's input size, or the reason why there are none."""
    sha256: str | None = None
    """The digest of the very bytes that were decoded. None if the file was not read."""


class Row(NamedTuple):
    """One file's prediction. The names of the fields are the stored columns of a part."""

    path: str
    label: str | None
    confidence: float | None
    top_k: str | None
    """A JSON list of the most likely labels, with their confidences."""
    model_version: str
    status: Status
    error: str | None
    stamp: str
    """Changes whenever the file's content may have changed."""
    model: str
    """The model's key, which tells apart two models that have the same version number."""
    run: str
    """The flow run that made the row."""
    decision: Decision | None = None
    labels: str | None = None
    """A JSON list of every label that applies."""
    certainty: float | None = None
    """The probability that all of `labels` is right. Older parts lack this and `sketch`."""
    sketch: str | None = None
    sha256: str | None = None
    """The hexadecimal digest of the bytes that were scored. None if the file could not be read, and
    in rows of formats 1 and 2, which also lack `scored_at`."""
    scored_at: str | None = None
    """The time in ISO 8601, in UTC."""

    def cells(self) -> tuple[Any, ...]:
        """The values of `COLUMNS`. Users see every status other than `ok` as `error`."""
        status = "ok" if self.status == "ok" else "error"
        prediction = (self.label, self.confidence, self.top_k, self.model_version)
        outcome = (status, self.error, self.decision, self.labels)
        return self.path, *prediction, *outcome, self.sha256, self.scored_at

    def record(self) -> dict[str, Any]:
        """The row as users see it in JSON."""
        record = dict(zip(COLUMNS, self.cells(), strict=True))
        for column in ("top_k", "labels"):
            if record[column]:
                record[column] = json.loads(record[column])
        return record


def path_of(file: StoredFile) -> str:
    """The path that the user sees. That of an archive's member starts with the archive's."""
    return f"{file.location}/{file.name}" if file.offset else file.location


def row_key(file: StoredFile) -> tuple[str, str]:
    """The `path` and `stamp` of a file's row. While both stay, the file is not read again."""
    return as_valid_utf8(path_of(file)), f"{file.size}:{file.stamp}"


def as_valid_utf8(text: str) -> str:
    """Escape what UTF-8 cannot encode. A file's name may hold any bytes."""
    if text.isascii():
        return text
    return text.encode(errors="backslashreplace").decode()


@dataclass(frozen=True, kw_only=True)
class PredictResult:
    """What a prediction run did with its files: listed = scored + reused + ignored + failed."""

    listed: int
    scored: int
    reused: int = 0
    ignored: int
    failed: int
    dropped: int = 0
    """Rows that left the output: their files were removed, renamed, changed or scored again."""
    dropped_files: tuple[str, ...] = ()
    """The locations of the tables in which those rows are saved."""
    model_version: str
    """The version that this run used. Reused rows may be of other versions."""
    versions: dict[str, int] = field(default_factory=dict)
    """How many of the scored and reused rows are of each version of the model."""
    output: str | None = None
    images_per_second: float | None = None
    decisions: dict[str, int] = field(default_factory=dict)
    """How many of the scored images are `accept`, `review` and `unknown`, if the model decides."""
    drift: tuple[str, ...] = ()
    """A sentence for each sign that the new images differ from earlier ones."""
    to_label: str | None = None
    """The location of a CSV file that lists the images that are most worth labelling."""
    label_studio_tasks: str | None = None
    """The location of the same list as Label Studio's tasks, with the predictions filled in."""
