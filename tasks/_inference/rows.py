"""One listed file's row, and the counts of a run."""

import json
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from pixkiln.tasks._inference.listing import path_of
from pixkiln.tasks._storage.base import StoredFile

Status = Literal["ok", "error", "retry", "refused", "ignored"]
"""`retry` and `refused` are errors that may pass, so the next run tries again."""
COLUMNS = ("path", "label", "confidence", "top_k", "model_version", "status", "error")


class Row(NamedTuple):
    path: str
    label: str | None
    confidence: float | None
    top_k: str | None
    """JSON."""
    model_version: str
    status: Status
    error: str | None
    stamp: str
    model: str
    """Tells apart two models that have the same version number."""
    run: str
    """The flow run that made the row."""

    def cells(self) -> tuple[Any, ...]:
        """What the user sees."""
        return *self[:5], "ok" if self.status == "ok" else "error", self.error

    def record(self) -> dict[str, Any]:
        record = dict(zip(COLUMNS, self.cells(), strict=True))
        return record | {"top_k": self.top_k and json.loads(self.top_k)}


def identity(file: StoredFile) -> tuple[str, str]:
    """The `path` and `stamp` of its row. A row is reused while both stay the same."""
    return readable(path_of(file)), f"{file.size}:{file.stamp}"


def readable(text: str) -> str:
    """A file's name need not be UTF-8."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


@dataclass(frozen=True, kw_only=True)
class PredictResult:
    """What became of each listed file: listed = scored + reused + ignored + failed."""

    listed: int
    scored: int
    reused: int = 0
    ignored: int
    failed: int
    model_version: str
    output: str | None = None
    images_per_second: float | None = None
    drift: tuple[str, ...] = ()
    to_label: str | None = None
