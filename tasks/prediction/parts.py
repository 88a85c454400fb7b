"""Rows as files: the sidecar's Parquet part for each chunk, and the tables that users read.

A part's file name holds everything that planning needs, so planning never opens an unchanged part.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from pixkiln.tasks.prediction.output import (
    FORMAT_VERSION,
    SUCCESS_FILE,
    DamagedSidecarError,
    Index,
    Output,
)
from pixkiln.tasks.prediction.rows import COLUMNS, Row
from pixkiln.tasks.runtime.text import write_csv
from pixkiln.tasks.storage import store

RETRY = "retry"
MIXED = "mixed"
_OPTIONAL_COLUMNS = ("certainty", "sketch", "sha256", "scored_at")
_NUMBER_COLUMNS = ("confidence", "certainty")

_ROWS_PER_GROUP = 2**15
_ROWS_PER_FILE = 2**18


class Part(NamedTuple):
    family: str
    """A digest of the model's name and `top_k`. Rows of another family are never reused."""
    chunk_digest: str
    """A digest of the paths and stamps of the chunk's files."""
    model: str
    """The key of the model that made all its rows, MIXED if several models did, or RETRY if any
    of its files should be tried again."""
    attempt: str

    @property
    def name(self) -> str:
        return "-".join(self) + ".parquet"


def list_parts(output: Output) -> list[Part]:
    """RETRY parts come first, so that a dict by chunk keeps a complete part where there is one."""
    parts = []
    for name in store.names_in(output.parts):
        fields = name.removesuffix(".parquet").split("-")
        if len(fields) == len(Part._fields):
            parts.append(Part(*fields))
    return sorted(parts, key=lambda part: part.model != RETRY)


def write_part(
    output: Output, family: str, chunk_digest: str, attempt: str, rows: list[Row]
) -> None:
    from pyarrow import parquet  # pyarrow is slow to import.

    part = Part(family, chunk_digest, _model_field(rows), attempt)
    with store.writing(f"{output.parts}/{part.name}") as draft, draft.open("wb") as file:
        table = as_arrow_table(Row._fields, rows)
        parquet.write_table(table, file, compression="zstd", write_page_checksum=True)


def read_part(output: Output, part: Part) -> list[Row] | None:
    """Return the part's rows, or None if it is missing or damaged."""
    import pyarrow  # pyarrow is slow to import.
    from pyarrow import parquet

    content = store.read(f"{output.parts}/{part.name}") or b""
    try:
        file = parquet.ParquetFile(pyarrow.BufferReader(content), page_checksum_verification=True)
        table = file.read(use_threads=False)
        columns = table.to_pydict()
        if "labels" not in columns:
            columns |= _columns_that_version_1_lacks(columns["label"])
        for name in _OPTIONAL_COLUMNS:
            columns.setdefault(name, [None] * len(table))
        return list(map(Row, *(columns[name] for name in Row._fields)))
    except (pyarrow.ArrowException, OSError, KeyError, UnicodeError):
        return None


def _columns_that_version_1_lacks(labels: list[str | None]) -> dict[str, list[str | None]]:
    """Its models gave one label, and made no decisions."""
    as_list = {label: json.dumps([label], ensure_ascii=False) for label in set(labels) if label}
    lists = [as_list[label] if label else None for label in labels]
    return {"decision": [None] * len(labels), "labels": lists}


def require_part(output: Output, part: Part) -> list[Row]:
    rows = read_part(output, part)
    if rows is None:
        raise DamagedSidecarError(f"{output.parts}/{part.name}")
    return rows


def has_lost_parts(output: Output, parts: list[Part], chunk_sizes: dict[str, int]) -> bool:
    """Whether the output has rows that none of `parts` holds.

    `chunk_sizes` has the number of files in each listed chunk, by digest. Their parts stay closed.
    """
    index = output.read_index() or Index()
    if not {part.name for part in parts}.issuperset(index.part_names):
        return True
    sizes = {}
    for part in parts:
        digest = part.chunk_digest
        sizes[digest] = chunk_sizes.get(digest) or len(read_part(output, part) or [])
    return sum(sizes.values()) < sum(index.counts.values())


def as_arrow_table(names: Sequence[str], rows: Iterable[Sequence[Any]]) -> Any:
    """`names` are the columns. All but `_NUMBER_COLUMNS` hold strings."""
    import pyarrow  # pyarrow is slow to import.

    columns = list(zip(*rows, strict=True))
    if not columns:
        columns = [() for _ in names]
    arrays = []
    for name, values in zip(names, columns, strict=True):
        column_type = pyarrow.float64() if name in _NUMBER_COLUMNS else pyarrow.string()
        arrays.append(pyarrow.array(values, column_type))
    return pyarrow.table(arrays, names=names)


def _model_field(rows: list[Row]) -> str:
    if any(row.status in ("retry", "refused") for row in rows):
        return RETRY
    models = {row.model for row in rows}
    return models.pop() if len(models) == 1 else MIXED


def write_rows(output: Output, rows: Iterator[Row]) -> None:
    if output.suffix:
        write_table(output.location, output.suffix, rows)
    else:
        _write_parquet_folder(output, rows)


def write_table(location: str, suffix: str, rows: Iterator[Row]) -> None:
    with store.writing(location) as draft:
        if suffix == ".csv":
            write_csv(draft, COLUMNS, map(Row.cells, rows))
        elif suffix == ".jsonl":
            _write_json_lines(draft, rows)
        else:
            _write_parquet(draft, rows)


def _write_json_lines(path: Path, rows: Iterator[Row]) -> None:
    with path.open("w") as file:
        file.writelines(json.dumps(row.record()) + "\n" for row in rows)


def _write_parquet(path: Path, rows: Iterator[Row]) -> None:
    from pyarrow import parquet  # pyarrow is slow to import.

    empty_table = as_arrow_table(COLUMNS, [])
    schema = empty_table.schema.with_metadata({"format_version": str(FORMAT_VERSION)})
    # pyarrow cannot open a path that is not UTF-8.
    with path.open("wb") as file, parquet.ParquetWriter(file, schema) as writer:
        while row_group := [row.cells() for row in islice(rows, _ROWS_PER_GROUP)]:
            writer.write_table(as_arrow_table(COLUMNS, row_group))


def _write_parquet_folder(output: Output, rows: Iterator[Row]) -> None:
    """The success file is removed first and written last, so readers can tell a complete folder."""
    names: list[str] = []
    for first_row in rows:  # Each pass also consumes the rest of one file's rows.
        if not names:
            store.remove(output.location, [SUCCESS_FILE])
        name = f"part-{len(names):05}.parquet"
        file_rows = chain([first_row], islice(rows, _ROWS_PER_FILE - 1))
        with store.writing(f"{output.location}/{name}") as draft:
            _write_parquet(draft, file_rows)
        names.append(name)

    leftover_names = set(output.published_names()) - set(names)
    store.remove(output.location, leftover_names)
    contents = {"format_version": FORMAT_VERSION, "parts": names}
    store.write(f"{output.location}/{SUCCESS_FILE}", json.dumps(contents).encode())
