"""Comparing the listing with the parts that exist, in bounded memory."""

import hashlib
import marshal
import sqlite3
import tempfile
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass

from pixkiln.model_zoo._errors import InputError
from pixkiln.tasks._config.parameters import PredictParameters
from pixkiln.tasks._config.settings import Limits
from pixkiln.tasks._inference.listing import stream_files
from pixkiln.tasks._inference.output import Output
from pixkiln.tasks._inference.parts import RETRY, Part, list_parts, read_part, write_part
from pixkiln.tasks._inference.pending import PendingChunk, fields_of, write_todo
from pixkiln.tasks._inference.rows import Row, identity
from pixkiln.tasks._models.references import ResolvedModel
from pixkiln.tasks._storage import store
from pixkiln.tasks._storage.base import StoredFile
from pixkiln.tasks._system.home import fingerprint
from pixkiln.tasks._system.progress import progress

_FEWEST, _USUAL_AT_FIRST, _USUAL_AT_MOST, _MOST_BYTES = 16, 64, 4096, 2**30


@dataclass(frozen=True, kw_only=True)
class PredictionPlan:
    """One start of a prediction run: what it listed, and what is left to score."""

    output: Output
    model: ResolvedModel
    attempt: str
    stretches: list[tuple[str, Part | None]]
    """In the order of the rows, each with the part that is reused for it."""
    listed: int
    waiting: int
    began: float


def stretches(files: Iterable[StoredFile]) -> Iterator[list[StoredFile]]:
    """Cut where a name's hash says so, so that one new file changes one stretch.

    Stretches grow along the listing: a small job has many to share out, and a large one few.
    """
    stretch, size, passed, usual = [], 0, 0, _USUAL_AT_FIRST
    for file in files:
        stretch.append(file)
        size += file.size
        at_a_cut = not zlib.crc32(ascii(file.name or file.location).encode()) % usual
        if (
            (at_a_cut and len(stretch) >= _FEWEST)
            or len(stretch) >= 4 * usual
            or size > _MOST_BYTES
        ):
            yield stretch
            passed += len(stretch)
            stretch, size = [], 0
            if passed > 32 * usual and usual < _USUAL_AT_MOST:
                usual *= 2
    if stretch:
        yield stretch


def plan(
    output: Output, attempt: str, model: ResolvedModel, params: PredictParameters, limits: Limits
) -> PredictionPlan:
    began, family = time.time(), fingerprint(model.name or model.key, params.top_k)[:8]
    store.remove(output.todo, store.names_in(output.todo))
    old = [part for part in list_parts(output) if part.family == family]
    fit = (p for p in old if p.model == model.key or not (params.rescore or p.model == RETRY))
    reusable = {part.stretch: part for part in sorted(fit, key=lambda p: p.model == model.key)}
    files = (f for f in stream_files(params.images, limits) if not output.holds(f.location))
    found: list[tuple[str, Part | None]] = []
    listed, changed = 0, 0
    with tempfile.TemporaryFile() as spool, progress("Listing", None, "files") as report:
        for stretch in stretches(files):
            # Format 2 has no references, so equal listings give equal bytes.
            packed = marshal.dumps(list(map(fields_of, stretch)), 2)
            digest = hashlib.sha256(packed).hexdigest()[:24]
            found.append((digest, reusable.get(digest)))
            if digest not in reusable:
                marshal.dump(packed, spool)
                changed += len(stretch)
            report(listed := listed + len(stretch))
        if not listed:
            raise InputError(f"There is no image in {', '.join(params.images)}.")
        spool.seek(0)
        stale = set(old) - {part for _, part in found} if changed else set()
        waiting, passed = 0, 0
        with closing(_OldRows(output, stale, model.key, only=params.rescore)) as known:
            for number, digest in enumerate(digest for digest, part in found if not part):
                stretch = [StoredFile(*fields) for fields in marshal.loads(marshal.load(spool))]
                items = [known.find(file) or file for file in stretch]
                rows = [item for item in items if isinstance(item, Row)]
                if len(rows) == len(items):
                    write_part(output, family, digest, attempt, rows)
                else:
                    shard = str(passed * params.shards // changed)
                    write_todo(
                        output, PendingChunk(attempt, f"{number:07}", shard, family, digest), items
                    )
                waiting, passed = waiting + len(items) - len(rows), passed + len(items)
    return PredictionPlan(
        output=output,
        model=model,
        attempt=attempt,
        stretches=found,
        listed=listed,
        waiting=waiting,
        began=began,
    )


class _OldRows:
    """The rows of parts whose stretch has changed, in a database on disk."""

    def __init__(self, output: Output, parts: set[Part], model: str, *, only: bool) -> None:
        self._database, self._empty = sqlite3.connect(""), not parts
        columns = ", ".join(Row._fields)
        self._database.execute(f"CREATE TABLE old ({columns}, PRIMARY KEY (path, stamp))")
        marks = ", ".join("?" * len(Row._fields))
        for part in sorted(parts):
            rows = [row for row in read_part(output, part) or () if row.status in ("ok", "error")]
            ours = (row for row in rows if row.model == model)
            self._database.executemany(f"INSERT OR REPLACE INTO old VALUES ({marks})", ours)
            if not only:
                self._database.executemany(f"INSERT OR IGNORE INTO old VALUES ({marks})", rows)

    def find(self, file: StoredFile) -> Row | None:
        query = "SELECT * FROM old WHERE path = ? AND stamp = ?"
        cells = None if self._empty else self._database.execute(query, identity(file)).fetchone()
        return Row(*cells) if cells else None

    def close(self) -> None:
        self._database.close()
