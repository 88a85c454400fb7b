"""Chunks that are still to be scored. They are stored in the sidecar, so any worker sees them."""

import gzip
import json
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from typing import NamedTuple

from pixkiln.model_zoo.errors import PixkilnError
from pixkiln.tasks.prediction.listing import file_fields
from pixkiln.tasks.prediction.output import DamagedSidecarError, Output
from pixkiln.tasks.prediction.parts import list_parts, write_part
from pixkiln.tasks.prediction.predictor import FilePredictor
from pixkiln.tasks.prediction.rows import Row
from pixkiln.tasks.storage import store
from pixkiln.tasks.storage.base import StoredFile

ChunkItem = Row | StoredFile
"""An old row that can be reused, or a file that must be scored."""

_MAX_REFUSED_SHARE = 0.1


class PendingChunk(NamedTuple):
    """The fields of a pending chunk's file name. `Part` explains `family` and `digest`."""

    attempt: str
    number: str
    """Padded with zeros, so that the names sort in the order of the listing."""
    shard: str
    family: str
    digest: str

    @property
    def name(self) -> str:
        return "-".join(self) + ".gz"


def write_pending_chunk(output: Output, chunk: PendingChunk, items: Iterable[ChunkItem]) -> None:
    stored = [item if isinstance(item, Row) else file_fields(item) for item in items]
    content = gzip.compress(json.dumps(stored).encode(), compresslevel=1)
    store.write(f"{output.pending}/{chunk.name}", content)


def remove_pending_chunks(output: Output) -> None:
    store.remove(output.pending, store.names_in(output.pending))


def pending_by_shard(output: Output, attempt: str) -> dict[int, list[PendingChunk]]:
    """The attempt's chunks that have no part yet. A shard that is finished has no entry."""
    scored_digests = {part.chunk_digest for part in list_parts(output) if part.attempt == attempt}
    pending: dict[int, list[PendingChunk]] = {}
    for name in store.names_in(output.pending):
        if not name.startswith(f"{attempt}-"):
            continue
        chunk = PendingChunk(*name.removesuffix(".gz").split("-"))
        if chunk.digest not in scored_digests:
            pending.setdefault(int(chunk.shard), []).append(chunk)
    return pending


def score_chunks(
    output: Output,
    chunks: list[PendingChunk],
    predictor: FilePredictor,
    on_part: Callable[[list[Row]], None],
) -> None:
    """Score each chunk and write its part. `on_part` is then called with the part's new rows.

    It stops early at a damaged chunk, which is then no longer pending. Publishing plans it again.
    """
    # Each chunk is read twice: for the predictor, and again to write its part. Keeping it in
    # memory instead has no bound, because the predictor may read ahead past any number of old rows.
    files = files_to_score(output, chunks)
    with suppress(DamagedSidecarError), closing(predictor.predict(files)) as predicted_rows:
        for chunk in chunks:
            on_part(finish_chunk(output, chunk, predicted_rows))


def finish_chunk(output: Output, chunk: PendingChunk, predicted_rows: Iterator[Row]) -> list[Row]:
    """Write the chunk's part, taking a row for each of its files. Returns the rows taken."""
    rows, new_rows = _fill_in_rows(_read_items(output, chunk), predicted_rows)
    write_part(output, chunk.family, chunk.digest, chunk.attempt, rows)
    return new_rows


def _read_items(output: Output, chunk: PendingChunk) -> list[ChunkItem]:
    location = f"{output.pending}/{chunk.name}"
    content = store.read(location) or b""
    try:
        stored = json.loads(gzip.decompress(content))
    except (gzip.BadGzipFile, EOFError, zlib.error, ValueError):
        output.require_attempt(chunk.attempt)  # A later run may have removed the chunk.
        store.remove(output.pending, [chunk.name])
        raise DamagedSidecarError(location) from None
    # A stored row has more fields than a stored file.
    return [Row(*item) if len(item) == len(Row._fields) else StoredFile(*item) for item in stored]


def files_to_score(output: Output, chunks: list[PendingChunk]) -> Iterator[StoredFile]:
    for chunk in chunks:
        for item in _read_items(output, chunk):
            if isinstance(item, StoredFile):
                yield item


def _fill_in_rows(
    items: list[ChunkItem], predicted_rows: Iterator[Row]
) -> tuple[list[Row], list[Row]]:
    """Replace each file with the next predicted row. Returns all the rows, and the new ones."""
    rows = []
    new_rows = []
    refused = 0
    for item in items:
        if not isinstance(item, StoredFile):
            rows.append(item)
            continue
        row = next(predicted_rows)
        rows.append(row)
        new_rows.append(row)
        if row.status == "refused":
            refused += 1
            # With this many, the cause is the credentials or the store, and not single objects.
            if refused > _MAX_REFUSED_SHARE * len(items):
                raise PixkilnError(row.error)
    return rows, new_rows
