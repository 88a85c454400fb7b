"""Finding out what is left to score, by comparing the listing with the rows of earlier runs.

A file whose path and stamp are unchanged keeps its row without being read. Any other file gets the
row of a vanished file with the same bytes, as after a rename, a copy in place or a `touch`.

It has two stages. The first lists the sources, and writes each chunk that has no part to a
temporary file, so that memory stays bounded. The second looks for old rows for those chunks' files,
by path and stamp or else by content, and stores what remains as pending chunks.

With `append`, the history takes the place of the old rows, and only new files are chunked.
"""

import hashlib
import logging
import marshal
import sqlite3
import tempfile
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from typing import IO, NamedTuple

from pixkiln.model_zoo.errors import InputError
from pixkiln.tasks.config.parameters import PredictParameters
from pixkiln.tasks.config.settings import Limits
from pixkiln.tasks.prediction.decoding import read_content
from pixkiln.tasks.prediction.history import open_history
from pixkiln.tasks.prediction.listing import (
    digest_chunk,
    pack_chunk,
    source_covers,
    source_locations,
    split_into_chunks,
    stream_files,
    unpack_chunk,
)
from pixkiln.tasks.prediction.output import Output
from pixkiln.tasks.prediction.parts import (
    RETRY,
    Part,
    has_lost_parts,
    list_parts,
    read_part,
    write_part,
)
from pixkiln.tasks.prediction.pending import (
    PendingChunk,
    remove_pending_chunks,
    write_pending_chunk,
)
from pixkiln.tasks.prediction.predictor import (
    PARALLEL_DOWNLOADS,
    BatchItem,
    batch_files,
    download,
    has_image,
    is_ignored_by_name,
    is_remote,
)
from pixkiln.tasks.prediction.rows import Row, SkipReason, as_valid_utf8, row_key
from pixkiln.tasks.registry.references import ResolvedModel
from pixkiln.tasks.runtime.home import fingerprint
from pixkiln.tasks.runtime.progress import progress
from pixkiln.tasks.runtime.text import format_list
from pixkiln.tasks.storage.base import StoredFile, UnreadableFileError, is_s3

log = logging.getLogger(__name__)

_FILES_PER_BATCH = 256
_SMALL_FILE_BYTES = 2**18
"""Handing a smaller local file to a thread takes longer than hashing it."""
_COLUMNS = ", ".join(Row._fields)
_PLACEHOLDERS = ", ".join("?" for _ in Row._fields)
_CREATE = f"""
    CREATE TABLE old ({_COLUMNS}, PRIMARY KEY (path, stamp));
    CREATE TABLE listed (path, stamp, PRIMARY KEY (path, stamp));
    CREATE TABLE vanished ({_COLUMNS});
    CREATE INDEX by_content ON vanished (sha256, path);
    CREATE TABLE hints (hint PRIMARY KEY);
"""
_INSERT_OR_REPLACE = f"INSERT OR REPLACE INTO old VALUES ({_PLACEHOLDERS})"
_INSERT_IF_ABSENT = f"INSERT OR IGNORE INTO old VALUES ({_PLACEHOLDERS})"
_SELECT = "SELECT * FROM old WHERE path = ? AND stamp = ?"
_FILL_VANISHED = """
    INSERT INTO vanished SELECT old.* FROM old LEFT JOIN listed USING (path, stamp)
    WHERE listed.path IS NULL AND sha256 IS NOT NULL
"""


def check_no_source_emptied(
    output: Output,
    sources: Sequence[str],
    limits: Limits,
    *,
    stale_parts: set[Part],
    has_lost_parts: bool,
) -> None:
    """Fail if a source holds no image, although an earlier run found some in it.

    The rows of such a source can only be in `stale_parts`, which no listed chunk reuses, or in a
    part that is lost.
    """
    if not stale_parts and not has_lost_parts:
        return
    empty_sources = _empty_sources(output, sources, limits)
    if not empty_sources:
        return

    for part in stale_parts:
        paths = [row.path for row in read_part(output, part) or [] if row.status != "ignored"]
        for source in empty_sources:
            escaped_source = as_valid_utf8(source)
            if any(source_covers(escaped_source, path) for path in paths):
                raise _emptied_error(source, f"{output.location} has rows from it")
    if has_lost_parts:
        raise _emptied_error(empty_sources[0], f"{output.location} may have rows from it")
    log.warning(f"There is no image in {format_list(empty_sources)}.")


def _empty_sources(output: Output, sources: Iterable[str], limits: Limits) -> list[str]:
    empty_sources = []
    for source in source_locations(sources):
        files = (file for file in stream_files([source], limits) if not output.owns(file.location))
        if not has_image(files, limits):
            empty_sources.append(source)
    return empty_sources


def _emptied_error(source: str, evidence: str) -> InputError:
    return InputError(
        f"There is no image in {source}, but {evidence}. The output is unchanged. Check that the "
        "source is mounted and complete. If it is meant to be empty, leave it out of the run."
    )


class OldRows:
    """The rows of stale parts. They are kept in a database on disk, so that memory stays bounded.

    A row of the current model is preferred. With `rescore`, no other model's row is reused.
    """

    def __init__(self, output: Output, parts: set[Part], model_key: str, *, rescore: bool) -> None:
        self._model_key = model_key
        self._database = sqlite3.connect("")  # An empty name makes a temporary file.
        self._database.executescript(_CREATE)
        for part in sorted(parts):
            rows = read_part(output, part) or []
            reusable = [row for row in rows if row.status in ("ok", "error")]
            from_this_model = [row for row in reusable if row.model == model_key]
            self._database.executemany(_INSERT_OR_REPLACE, from_this_model)
            if not rescore:
                self._database.executemany(_INSERT_IF_ABSENT, reusable)
        self._is_empty = not self._database.total_changes

    def find(self, file: StoredFile) -> Row | None:
        if self._is_empty:
            return None
        cells = self._database.execute(_SELECT, row_key(file)).fetchone()
        return Row(*cells) if cells else None

    def follow_content(self, files: Callable[[], Iterable[StoredFile]], limits: Limits) -> None:
        """Let `find` give each of the files the row of a vanished file that had the same bytes."""
        if self._is_empty or not self._find_vanished(files()):
            return
        candidates = (file for file in files() if self._may_match(file) and not self.find(file))
        with progress("Comparing", None, "files") as report:
            for count, (file, sha256) in enumerate(hash_files(candidates, limits), 1):
                path, stamp = row_key(file)
                row = self._vanished_row(sha256, path) if sha256 else None
                if row:
                    self._database.execute(_INSERT_IF_ABSENT, row._replace(path=path, stamp=stamp))
                report(count)

    def close(self) -> None:
        self._database.close()

    def _find_vanished(self, files: Iterable[StoredFile]) -> bool:
        """Whether any row with a digest has lost its file. In a growing folder, none has."""
        database = self._database
        database.executemany("INSERT OR IGNORE INTO listed VALUES (?, ?)", map(row_key, files))
        if not database.execute(_FILL_VANISHED).rowcount:
            return False
        vanished = database.execute("SELECT path, stamp FROM vanished")
        # An ETag follows the content, and saves a download. Of a local file, only the size does.
        hints = ((stamp if is_s3(path) else _size_in(stamp),) for path, stamp in vanished)
        database.executemany("INSERT OR IGNORE INTO hints VALUES (?)", hints)
        return True

    def _may_match(self, file: StoredFile) -> bool:
        _, stamp = row_key(file)
        query = "SELECT 1 FROM hints WHERE hint IN (?, ?)"
        return bool(self._database.execute(query, (stamp, _size_in(stamp))).fetchone())

    def _vanished_row(self, sha256: str, path: str) -> Row | None:
        """Among copies of one image, each keeps the row of its own path."""
        query = "SELECT * FROM vanished WHERE sha256 = ?"
        at_path = f"{query} AND path = ? ORDER BY model = ? DESC"
        cells = (
            self._database.execute(at_path, (sha256, path, self._model_key)).fetchone()
            or self._database.execute(f"{query} LIMIT 1", (sha256,)).fetchone()
        )
        return Row(*cells) if cells else None


def _size_in(stamp: str) -> str:
    return stamp.partition(":")[0]


def hash_files(
    files: Iterable[StoredFile], limits: Limits
) -> Generator[tuple[StoredFile, str | None], None, None]:
    """Yield each file with its SHA-256, or with None if it is not an image or cannot be read."""
    with ThreadPoolExecutor(PARALLEL_DOWNLOADS) as pool:
        for batch in batch_files(files, _FILES_PER_BATCH, limits):
            batch_of_files, items = zip(*batch, strict=True)
            is_slow = any(is_remote(item) or file.size > _SMALL_FILE_BYTES for file, item in batch)
            digests = pool.map(_hash, items) if is_slow else map(_hash, items)
            yield from zip(batch_of_files, digests, strict=True)


def _hash(item: BatchItem) -> str | None:
    item = download(item)
    if isinstance(item, SkipReason):
        return None
    try:
        return hashlib.sha256(read_content(item)).hexdigest()
    except UnreadableFileError:
        return None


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
    ignored: int = 0
    """The number of files that are no images, and are in no chunk."""


def plan_prediction(
    output: Output, model: ResolvedModel, params: PredictParameters, limits: Limits
) -> PredictionPlan:
    """Plan the attempt that `output.begin_attempt` has started, and store its pending chunks."""
    started_at = time.time()
    output.check(append=params.append)  # It may have gained a history while this run waited.
    remove_pending_chunks(output)
    family = fingerprint(model.name or model.key, params.top_k)[:8]
    listed_files = stream_files(params.images, limits, may_be_empty=params.append)
    files = (file for file in listed_files if not output.owns(file.location))

    with tempfile.TemporaryFile() as spool, progress("Listing", None, "files") as report:
        listing = _Listing(spool, report)
        if params.append:
            history = open_history(output, per_model=params.rescore)
            listing.add_new_files(files, lambda file: history.has_row(file, model.key))
            old_parts: set[Part] = set()
            are_parts_lost = False
        else:
            old_parts, are_parts_lost = _list_against_parts(
                output, listing, files, family, model, params, limits
            )
        with closing(OldRows(output, old_parts, model.key, rescore=params.rescore)) as old_rows:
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
        ignored=listing.ignored_count,
    )


def _list_against_parts(
    output: Output,
    listing: "_Listing",
    files: Iterable[StoredFile],
    family: str,
    model: ResolvedModel,
    params: PredictParameters,
    limits: Limits,
) -> tuple[set[Part], bool]:
    """Returns the stale parts that may have rows to reuse, and whether any part is lost."""
    all_parts = list_parts(output)
    old_parts = [part for part in all_parts if part.family == family]
    listing.add_files(files, _reusable_parts(old_parts, model.key, rescore=params.rescore))
    stale_parts = set(all_parts) - {chunk.reused_part for chunk in listing.chunks}
    chunk_sizes = {chunk.digest: chunk.size for chunk in listing.chunks}
    are_parts_lost = has_lost_parts(output, all_parts, chunk_sizes)
    check_no_source_emptied(
        output, params.images, limits, stale_parts=stale_parts, has_lost_parts=are_parts_lost
    )
    if not listing.file_count:
        raise InputError(f"There is no image in {format_list(params.images)}.")
    useful_parts = stale_parts.intersection(old_parts) if listing.changed_file_count else set()
    return useful_parts, are_parts_lost


def _reusable_parts(parts: list[Part], model_key: str, *, rescore: bool) -> dict[str, Part]:
    """The parts that can be reused whole, by chunk digest. The current model's are preferred."""
    from_this_model = {part.chunk_digest: part for part in parts if part.model == model_key}
    if rescore:
        return from_this_model
    from_any_model = {part.chunk_digest: part for part in parts if part.model != RETRY}
    return from_any_model | from_this_model


class _Listing:
    """The result of the first stage. A chunk counts as changed if it has no part to reuse."""

    def __init__(self, spool: IO[bytes], report_progress: Callable[[int], None]) -> None:
        self._spool = spool
        self._report_progress = report_progress
        self.chunks: list[ListedChunk] = []
        self.file_count = 0
        self.changed_file_count = 0
        self.ignored_count = 0

    def add_new_files(
        self, files: Iterable[StoredFile], has_row: Callable[[StoredFile], bool]
    ) -> None:
        """The other files are only counted."""

        def is_new(file: StoredFile) -> bool:
            if is_ignored_by_name(file):
                self.ignored_count += 1
            elif not has_row(file):
                return True
            self.file_count += 1
            self._report_progress(self.file_count)
            return False

        self.add_files(filter(is_new, files), {})

    def add_files(self, files: Iterable[StoredFile], reusable_parts: dict[str, Part]) -> None:
        for chunk in split_into_chunks(files):
            packed = pack_chunk(chunk)
            digest = digest_chunk(packed)
            self.chunks.append(ListedChunk(digest, len(chunk), reusable_parts.get(digest)))
            if digest not in reusable_parts:
                marshal.dump(packed, self._spool)
                self.changed_file_count += len(chunk)
            self.file_count += len(chunk)
            self._report_progress(self.file_count)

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
