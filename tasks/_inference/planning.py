"""Finding out what is left to score, by comparing the listing with the parts that exist.

It has two stages. The first lists the sources, and writes each chunk that has no part to a
temporary file, so that memory stays bounded. The second looks for old rows for those chunks' files,
by path and stamp or else by content, and stores what remains as pending chunks.
"""

import marshal
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import IO, NamedTuple

from pixkiln.model_zoo._errors import InputError
from pixkiln.tasks._config.parameters import PredictParameters
from pixkiln.tasks._config.settings import Limits
from pixkiln.tasks._inference.chunks import (
    digest_chunk,
    pack_chunk,
    split_into_chunks,
    unpack_chunk,
)
from pixkiln.tasks._inference.empty_sources import check_no_source_emptied
from pixkiln.tasks._inference.listing import stream_files
from pixkiln.tasks._inference.old_rows import OldRows
from pixkiln.tasks._inference.output import Output
from pixkiln.tasks._inference.parts import RETRY, Part, has_lost_parts, list_parts, write_part
from pixkiln.tasks._inference.pending import (
    PendingChunk,
    remove_pending_chunks,
    write_pending_chunk,
)
from pixkiln.tasks._inference.rows import Row
from pixkiln.tasks._models.references import ResolvedModel
from pixkiln.tasks._storage.base import StoredFile
from pixkiln.tasks._system.home import fingerprint
from pixkiln.tasks._system.progress import progress
from pixkiln.tasks._system.text import format_list


class ListedChunk(NamedTuple):
    digest: str
    size: int
    """The number of its files."""
    reused_part: Part | None


@dataclass(frozen=True, kw_only=True)
class PredictionPlan:
    """One attempt of a prediction run: what it listed, and what is left to score."""

    output: Output
    model: ResolvedModel
    params: PredictParameters
    limits: Limits
    attempt: str
    chunks: list[ListedChunk]
    """In the order of the output's rows."""
    listed: int
    """The number of files in the sources."""
    waiting: int
    """The number of files that have no row to reuse."""
    has_lost_parts: bool
    """Whether the output has rows that the sidecar no longer has."""
    started_at: float


def plan_prediction(
    output: Output, model: ResolvedModel, params: PredictParameters, limits: Limits
) -> PredictionPlan:
    """Plan the attempt that `output.begin_attempt` has started, and store its pending chunks."""
    started_at = time.time()
    remove_pending_chunks(output)
    family = fingerprint(model.name or model.key, params.top_k)[:8]
    all_parts = list_parts(output)
    old_parts = [part for part in all_parts if part.family == family]
    reusable_parts = _reusable_parts(old_parts, model.key, rescore=params.rescore)
    files = (file for file in stream_files(params.images, limits) if not output.owns(file.location))

    with tempfile.TemporaryFile() as spool, progress("Listing", None, "files") as report:
        listing = _Listing(spool)
        listing.add_files(files, reusable_parts, report)
        stale_parts = set(all_parts) - {chunk.reused_part for chunk in listing.chunks}
        chunk_sizes = {chunk.digest: chunk.size for chunk in listing.chunks}
        are_parts_lost = has_lost_parts(output, all_parts, chunk_sizes)
        check_no_source_emptied(
            output, params.images, limits, stale_parts=stale_parts, has_lost_parts=are_parts_lost
        )
        if not listing.file_count:
            raise InputError(f"There is no image in {format_list(params.images)}.")

        useful_parts = stale_parts.intersection(old_parts) if listing.changed_file_count else set()
        with closing(OldRows(output, useful_parts, model.key, rescore=params.rescore)) as old_rows:
            old_rows.follow_content(listing.changed_files, limits)
            waiting = _store_changed_chunks(output, listing, old_rows, family, params.shards)

    return PredictionPlan(
        output=output,
        model=model,
        params=params,
        limits=limits,
        attempt=output.attempt,
        chunks=listing.chunks,
        listed=listing.file_count,
        waiting=waiting,
        has_lost_parts=are_parts_lost,
        started_at=started_at,
    )


def _reusable_parts(parts: list[Part], model_key: str, *, rescore: bool) -> dict[str, Part]:
    """The parts that can be reused whole, by chunk digest. The current model's are preferred."""
    from_this_model = {part.chunk_digest: part for part in parts if part.model == model_key}
    if rescore:
        return from_this_model
    from_any_model = {part.chunk_digest: part for part in parts if part.model != RETRY}
    return from_any_model | from_this_model


class _Listing:
    """The result of the first stage. A chunk counts as changed if it has no part to reuse."""

    def __init__(self, spool: IO[bytes]) -> None:
        self._spool = spool
        self.chunks: list[ListedChunk] = []
        self.file_count = 0
        self.changed_file_count = 0

    def add_files(
        self,
        files: Iterable[StoredFile],
        reusable_parts: dict[str, Part],
        report_progress: Callable[[int], None],
    ) -> None:
        for chunk in split_into_chunks(files):
            packed = pack_chunk(chunk)
            digest = digest_chunk(packed)
            self.chunks.append(ListedChunk(digest, len(chunk), reusable_parts.get(digest)))
            if digest not in reusable_parts:
                marshal.dump(packed, self._spool)
                self.changed_file_count += len(chunk)
            self.file_count += len(chunk)
            report_progress(self.file_count)

    def changed_chunks(self) -> Iterator[tuple[str, list[StoredFile]]]:
        """Yield the digest and the files of each changed chunk."""
        self._spool.seek(0)
        for chunk in self.chunks:
            if chunk.reused_part is None:
                yield chunk.digest, unpack_chunk(marshal.load(self._spool))

    def changed_files(self) -> Iterator[StoredFile]:
        return (file for _, files in self.changed_chunks() for file in files)


def _store_changed_chunks(
    output: Output, listing: _Listing, old_rows: OldRows, family: str, shards: int
) -> int:
    """Store each as a part if all its files have old rows, and otherwise as a pending chunk.

    Returns the number of files that are left to score.
    """
    waiting = 0
    files_done = 0
    for number, (digest, files) in enumerate(listing.changed_chunks()):
        items = [old_rows.find(file) or file for file in files]
        rows = [item for item in items if isinstance(item, Row)]
        if len(rows) == len(files):
            write_part(output, family, digest, output.attempt, rows)
        else:
            # Each shard gets consecutive chunks, with about the same number of files.
            shard = files_done * shards // listing.changed_file_count
            chunk = PendingChunk(output.attempt, f"{number:07}", str(shard), family, digest)
            write_pending_chunk(output, chunk, items)
        waiting += len(files) - len(rows)
        files_done += len(files)
    return waiting
