"""Stretches that wait to be scored. They lie in the sidecar, where any worker finds them."""

import gzip
import json
from collections.abc import Callable, Iterable
from contextlib import closing
from typing import NamedTuple

from pixkiln.model_zoo._errors import PixkilnError
from pixkiln.tasks._inference.output import Output, TakenOverError
from pixkiln.tasks._inference.parts import list_parts, write_part
from pixkiln.tasks._inference.predictor import FilePredictor
from pixkiln.tasks._inference.rows import Row
from pixkiln.tasks._storage import store
from pixkiln.tasks._storage.base import StoredFile

_MOST_REFUSED = 0.1


class PendingChunk(NamedTuple):
    attempt: str
    number: str
    shard: str
    family: str
    stretch: str

    @property
    def name(self) -> str:
        return "-".join(self) + ".gz"


def fields_of(file: StoredFile) -> tuple[str, str, int, str, int]:
    return file.name, file.location, file.size, file.stamp, file.offset


def write_todo(output: Output, todo: PendingChunk, items: Iterable[Row | StoredFile]) -> None:
    """`items` has a row where an old one will do, and otherwise the file."""
    stored = [item if isinstance(item, Row) else fields_of(item) for item in items]
    store.write(f"{output.todo}/{todo.name}", gzip.compress(json.dumps(stored).encode(), 1))


def _read_todo(output: Output, todo: PendingChunk) -> list[Row | StoredFile]:
    if (content := store.read(f"{output.todo}/{todo.name}")) is None:
        raise TakenOverError(f"Another run has finished, or taken over, {output.location}.")
    stored = json.loads(gzip.decompress(content))
    return [Row(*item) if len(item) == len(Row._fields) else StoredFile(*item) for item in stored]


def pending_by_shard(output: Output, attempt: str) -> dict[int, list[PendingChunk]]:
    done = {part.stretch for part in list_parts(output) if part.attempt == attempt}
    left: dict[int, list[PendingChunk]] = {}
    for name in store.names_in(output.todo):
        if name.startswith(f"{attempt}-"):
            todo = PendingChunk(*name.removesuffix(".gz").split("-"))
            if todo.stretch not in done:
                left.setdefault(int(todo.shard), []).append(todo)
    return left


def score_chunks(
    output: Output,
    todos: list[PendingChunk],
    predictor: FilePredictor,
    on_part: Callable[[list[Row]], None],
) -> None:
    """Write each stretch's part. `on_part` then gets the rows that are new in it."""
    # Each is read twice, since the predictor may look ahead past any number of old rows.
    items = (item for todo in todos for item in _read_todo(output, todo))
    with closing(
        predictor.predict(item for item in items if isinstance(item, StoredFile))
    ) as scored:
        for todo in todos:
            stretch = _read_todo(output, todo)
            rows, new, refused = [], [], 0
            for item in stretch:
                if isinstance(item, StoredFile):
                    new.append(item := next(scored))
                    refused += item.status == "refused"
                    if refused > _MOST_REFUSED * len(stretch):  # It is the key, or the store.
                        raise PixkilnError(item.error)
                rows.append(item)
            write_part(output, todo.family, todo.stretch, todo.attempt, rows)
            on_part(new)
