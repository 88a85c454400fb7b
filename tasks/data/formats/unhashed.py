"""Signs that a file is no longer the one that a row without a hash was written for.

Releases 0.1 and 0.2 listed images by their paths alone. What can still vouch for such a row is what
nobody edits: the Label Studio tasks and the parts in a prediction's sidecar, and a review's page.
A table's own time can show that a file came later, but never that it did not. A file's change time
is no sign by itself, since chmod and a hard link move it too.
"""

import json
import math
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from pixkiln.model_zoo.errors import InputError
from pixkiln.tasks.data.formats.label_studio import image_path
from pixkiln.tasks.data.formats.records import LIST_NAME, LabelFile, Origin, Row
from pixkiln.tasks.data.manifest import Entry, Reason, ReasonKind
from pixkiln.tasks.storage import archives, store
from pixkiln.tasks.storage.base import RefusedError, StoredFile, is_s3

_DROPPED_NAME = re.compile(r"dropped-\d{8}-")
_SIDECARS = ("*.pixkiln", "_pixkiln", "*/*.pixkiln", "*/_pixkiln")
_S3_THREADS = 32


class _Verdict(Enum):
    SAME = auto()
    CHANGED = auto()
    UNKNOWN = auto()


class _Record(NamedTuple):
    """What a sidecar says of one path."""

    version: str
    confidences: tuple[float | None, ...]
    stamp: str = ""
    """Of a row in a part: the file's size and stamp when it was scored."""
    time: float = 0.0
    """Of a task: when its list was written."""

    def agrees_with(self, row: Row) -> bool:
        """Another image, or another model, hardly ever gives the same confidence."""
        return row.confidence is not None and any(
            math.isclose(1 - row.confidence, 1 - each, rel_tol=1e-3, abs_tol=2e-6)
            for each in self.confidences
            if each is not None
        )


@dataclass
class _Evidence:
    tasks: dict[str, list[_Record]] = field(default_factory=lambda: defaultdict(list))
    scored: dict[str, list[_Record]] = field(default_factory=lambda: defaultdict(list))
    last_runs: dict[str, float] = field(default_factory=dict)
    """When each version of the model last wrote a list, as every run does that scores an image."""

    def listed_at(self, row: Row) -> float | None:
        """The latest time at which the row can have been written."""
        tasks = self.tasks[row.path]
        times = [task.time for task in tasks if task.agrees_with(row)]
        if row.version and not times:
            return self.last_runs.get(row.version)
        return max(times or [task.time for task in tasks], default=None)


def skip_changed_files(
    source: LabelFile, origin: Origin, rows: Sequence[Row], entries: Sequence[Entry]
) -> None:
    """Skip each row without a hash whose file shows a sign of change."""
    pairs = [
        (row, entry)
        for row, entry in zip(rows, entries, strict=True)
        if not row.digest and row.may_be_used and entry.file.stamp
    ]
    if origin is Origin.PREDICTIONS and _DROPPED_NAME.match(posixpath.basename(source.file.name)):
        for _, entry in pairs:
            entry.skip(Reason(ReasonKind.DROPPED_WITHOUT_HASH))
        return
    pairs = [(row, entry) for row, entry in pairs if not archives.is_packed(entry.file)]
    if origin is Origin.LABEL_STUDIO:  # pixkiln's tasks have full paths.
        pairs = [pair for pair in pairs if pair[0].path.startswith(("/", "s3://"))]
    if not pairs:
        return

    evidence = _read_evidence(source.file, origin, [row for row, _ in pairs])
    if origin is Origin.LABEL_STUDIO:
        # Anybody else's images may have been copied since, and are still the same.
        pairs = [pair for pair in pairs if pair[0].is_from_list or evidence.tasks[pair[0].path]]
    table = source.file.location
    saved = math.inf if archives.is_packed(source.file) else _written_at(table) or math.inf
    companion = _written_at(_companion(table, origin))
    unknown = 0
    times = _modified([entry.file for _, entry in pairs])
    for (row, entry), modified in zip(pairs, times, strict=True):
        # Label Studio showed the file as it was when it was annotated.
        listed = row.labelled_at or companion or evidence.listed_at(row)
        verdict = _Verdict.CHANGED
        if modified <= min(saved, listed or math.inf):
            verdict = _judge(row, entry.file, listed, evidence.scored[row.path])
        if verdict is _Verdict.CHANGED:
            entry.skip(Reason(ReasonKind.NEWER_THAN_TABLE))
        unknown += verdict is _Verdict.UNKNOWN
    if unknown:
        source.findings.warnings.append(
            f"{unknown:,} row(s) of {source.title} have no sha256, and nothing shows whether their "
            "files are still the images that were labelled. They are used."
            + ("" if origin is Origin.REVIEW else " To have them checked, put it in its sidecar.")
        )


def _judge(row: Row, file: StoredFile, listed: float | None, scored: list[_Record]) -> _Verdict:
    """For a file that is no newer than the row. A photo from a camera keeps an old time."""
    own = [
        record
        for record in scored
        if record.agrees_with(row)
        or (row.confidence is None and listed and 0 < _touched_at(record.stamp) <= listed)
    ]
    if own:
        now = _without_change_time(f"{file.size}:{file.stamp}")
        is_same = any(_without_change_time(record.stamp) == now for record in own)
        return _Verdict.SAME if is_same else _Verdict.CHANGED
    if any(record.version == row.version for record in scored) and row.confidence is not None:
        return _Verdict.CHANGED  # The same model now says something else.
    if listed and _touched_at(file.stamp) <= listed:
        return _Verdict.SAME
    # Predictions by another version are a sign only for a file that has been touched since.
    return _Verdict.CHANGED if scored and (listed or not row.version) else _Verdict.UNKNOWN


def _without_change_time(stamp: str) -> str:
    return stamp.partition(".")[0]


def _touched_at(stamp: str) -> float:
    """The change time in a local file's stamp. An ETag has none, and gives 0."""
    with suppress(ValueError):
        return int(stamp.partition(".")[2], 16) / 1e9
    return 0.0


def _modified(files: Sequence[StoredFile]) -> list[float]:
    locations = [file.location for file in files]
    if any(map(is_s3, locations)):
        with ThreadPoolExecutor(_S3_THREADS) as pool:
            return list(pool.map(store.modified_at, locations))
    return list(map(store.modified_at, locations))


def _written_at(location: str) -> float | None:
    """Rounded up, since S3 drops the fraction of a second. None if there is no such file."""
    with suppress(RefusedError):
        time = location and store.modified_at(location)
        if time:
            return time + 1 if is_s3(location) else time
    return None


def _companion(table: str, origin: Origin) -> str:
    """The file that was written with the table, and that filling the table in does not touch."""
    if origin is Origin.REVIEW:
        return posixpath.join(posixpath.dirname(table), "review.html")
    return posixpath.splitext(table)[0] + ".xml" if origin is Origin.TO_LABEL else ""


def _read_evidence(table: StoredFile, origin: Origin, rows: Sequence[Row]) -> _Evidence:
    """From the nearest sidecar that these rows can have come from."""
    paths = {row.path for row in rows}
    own = (posixpath.dirname(table.location), f"{table.location}.pixkiln")
    for sidecar in () if origin is Origin.REVIEW else _sidecars(own, paths):
        evidence = _Evidence()
        with suppress(InputError, RefusedError):  # A bucket may allow reading but not listing.
            _read_tasks(sidecar, paths, evidence)
            if evidence.tasks or origin is not Origin.LABEL_STUDIO:
                _read_parts(sidecar, paths, evidence)
        is_known = bool(evidence.tasks or evidence.scored)
        if is_known and (sidecar in own or origin is Origin.LABEL_STUDIO):
            return evidence
        for row in rows if is_known else ():
            records = evidence.tasks[row.path] + evidence.scored[row.path]
            if any(record.agrees_with(row) for record in records):
                return evidence
    return _Evidence()


def _sidecars(own: Sequence[str], paths: set[str]) -> Iterator[str]:
    """The table's own, and then those near the table or near its images."""
    yield from own
    folders = [] if is_s3(own[0]) else [Path(own[0])]
    local = [posixpath.dirname(path) for path in paths if path.startswith("/")]
    if local:
        images = Path(os.path.commonpath(local))
        folders += [images, images.parent]
    for folder in dict.fromkeys(folders):
        for pattern in _SIDECARS if folder != folder.parent else ():
            with suppress(OSError, ValueError):
                yield from map(str, sorted(folder.glob(pattern)))


def _read_tasks(sidecar: str, paths: set[str], evidence: _Evidence) -> None:
    for name in store.names_in(sidecar):
        if not (name.endswith(".json") and LIST_NAME.fullmatch(name.removesuffix(".json"))):
            continue
        time = _written_at(f"{sidecar}/{name}") or 0.0
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            for task in json.loads(store.read(f"{sidecar}/{name}") or b""):
                path = task["data"].get("path") or image_path(task["data"]["image"])
                prediction = task["predictions"][0]
                version = prediction["model_version"].rpartition("/")[2]
                evidence.last_runs[version] = max(time, evidence.last_runs.get(version, 0.0))
                if path in paths:
                    evidence.tasks[path].append(_Record(version, (prediction["score"],), time=time))


def _read_parts(sidecar: str, paths: set[str], evidence: _Evidence) -> None:
    parts = [f"parts/{name}" for name in store.names_in(f"{sidecar}/parts")]
    # Appending moves the parts' rows into the history's first batch.
    first_batch = [f"history/{name}" for name in store.names_in(f"{sidecar}/history")[:1]]
    for name in parts + first_batch:
        import pyarrow  # Slow to import.
        from pyarrow import parquet

        with suppress(pyarrow.ArrowException, OSError, KeyError):
            content = pyarrow.BufferReader(store.read(f"{sidecar}/{name}") or b"")
            wanted = ["path", "model_version", "confidence", "certainty", "stamp"]
            for row in parquet.ParquetFile(content).read(wanted, use_threads=False).to_pylist():
                if row["path"] in paths and row["confidence"] is not None:
                    confidences = (row["confidence"], row.get("certainty"))
                    record = _Record(row["model_version"], confidences, row["stamp"])
                    evidence.scored[row["path"]].append(record)
