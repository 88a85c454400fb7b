"""Predictions for files, folders, archives and prefixes."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Literal

import numpy as np

from pixkiln.model_zoo._atomic import atomic_file, write_json
from pixkiln.model_zoo._card import read_card
from pixkiln.model_zoo._errors import InputError
from pixkiln.model_zoo._images import read_pixels
from pixkiln.tasks._datasets.decoding import read_each
from pixkiln.tasks._datasets.filters import why_not_an_image
from pixkiln.tasks._datasets.sources import fetch_source
from pixkiln.tasks._models.references import ResolvedModel
from pixkiln.tasks._progress import progress
from pixkiln.tasks._settings import Settings, load_settings
from pixkiln.tasks._storage.archives import is_archive, list_unpacked
from pixkiln.tasks._storage.files import (
    StoredFile,
    check_writable,
    describe_file,
    is_s3,
    list_files,
    local_path,
)
from pixkiln.tasks._text import write_csv

FORMAT_VERSION = 1
_CHUNK_BYTES = 2**23


@dataclass(frozen=True, kw_only=True)
class Row:
    path: str
    label: str | None = None
    confidence: float | None = None
    top_k: list[dict[str, str | float]] | None = None
    model_version: str
    status: Literal["ok", "error"] = "ok"
    error: str | None = None


@dataclass(frozen=True, kw_only=True)
class PredictResult:
    """What became of each listed file: listed = scored + reused + ignored + failed."""

    listed: int
    scored: int
    reused: int = 0
    ignored: int
    failed: int
    model_version: str
    output: str | None


def list_images(sources: Sequence[str], settings: Settings) -> tuple[list[StoredFile], int]:
    """The images, each named by its full path, and the number of other files."""
    images: dict[str, StoredFile] = {}
    others = set()
    for source in sources:
        where = source if "://" in source else str(local_path(source))
        if is_archive(where):
            unpacked = fetch_source(where, settings)
            where, files = unpacked.title, list_unpacked(Path(unpacked.location))
        elif (file := describe_file(where, where)).stamp:
            images[where] = file  # Named by the user, so never ignored.
            continue
        elif is_s3(where) or Path(where).is_dir():
            files = list_files(where)
        else:
            raise InputError(f"{where} does not exist.")
        for file in files:
            path = f"{where.rstrip('/')}/{file.name}"
            if why_not_an_image(file):
                others.add(path)
            else:
                images[path] = replace(file, name=path)
    if not images:
        raise InputError(f"There is no image in {', '.join(sources)}.")
    return list(images.values()), len(others - images.keys())


def predict_rows(
    model: ResolvedModel, files: Sequence[StoredFile], top_k: int, settings: Settings
) -> Iterator[Row]:
    from pixkiln.model_zoo import Classifier

    classifier, size = Classifier.load(model.folder), read_card(model.folder).preprocessing.size
    results = read_each(files, lambda content: read_pixels(content, size), settings.limits)
    decoded, done = zip(files, results, strict=True), 0
    with progress("Predicting", len(files), "images") as report:
        while chunk := list(islice(decoded, max(1, _CHUNK_BYTES // (3 * size**2)))):
            good = [pixels for _, pixels in chunk if not isinstance(pixels, str)]
            answers = iter(classifier._predict_pixels(np.stack(good), top_k) if good else ())
            for file, pixels in chunk:
                row = Row(path=file.name, model_version=model.version)
                if isinstance(pixels, str):
                    yield replace(row, status="error", error=pixels)
                    continue
                answer = next(answers)
                top: list[dict[str, str | float]] = [
                    {"label": label, "confidence": round(share, 6)} for label, share in answer.top_k
                ]
                confidence = round(answer.confidence, 6)
                yield replace(row, label=answer.label, confidence=confidence, top_k=top)
            report(done := done + len(chunk))


def tally(statuses: Counter[str], ignored: int, version: str, output: str | None) -> PredictResult:
    return PredictResult(
        listed=statuses.total() + ignored,
        scored=statuses["ok"],
        ignored=ignored,
        failed=statuses["error"],
        model_version=version,
        output=output,
    )


def check_output(output: str) -> Path:
    path = local_path(output)
    if path.suffix.lower() not in (".csv", ".jsonl") or path.is_dir():
        raise InputError(f"The output must be a file that ends in .csv or .jsonl, not {path}.")
    if path.exists() and path.stat().st_size and not _sidecar(path).exists():
        raise InputError(f"{path} exists, and pixkiln did not write it. Choose another output.")
    check_writable(path.parent)
    return path


def predict_to_file(
    model: ResolvedModel, sources: Sequence[str], output: str, top_k: int
) -> PredictResult:
    path, settings = check_output(output), load_settings()
    files, ignored = list_images(sources, settings)
    statuses: Counter[str] = Counter()

    def counted() -> Iterator[Row]:
        for row in predict_rows(model, files, top_k, settings):
            statuses[row.status] += 1
            yield row

    if not _sidecar(path).exists():  # First, so that a killed run's output is known to be ours.
        write_json(_sidecar(path), {"format_version": FORMAT_VERSION})
    _write_rows(path, counted())
    result = tally(statuses, ignored, model.version, str(path))
    about = {"format_version": FORMAT_VERSION, "model": model.title, "sources": list(sources)}
    write_json(_sidecar(path), about | asdict(result))
    return result


def _sidecar(path: Path) -> Path:
    return path.with_name(f"{path.name}.pixkiln.json")


def _write_rows(path: Path, rows: Iterable[Row]) -> None:
    if path.suffix.lower() == ".csv":
        cells = (
            vars(row) | {"top_k": row.top_k and json.dumps(row.top_k, ensure_ascii=False)}
            for row in rows
        )
        write_csv(path, list(Row.__annotations__), (list(row.values()) for row in cells))
    else:
        with atomic_file(path) as draft, draft.open("w") as file:
            file.writelines(json.dumps(vars(row)) + "\n" for row in rows)
