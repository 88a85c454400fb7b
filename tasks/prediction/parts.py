"""Rows as files: the sidecar's Parquet part for each chunk, and the tables that users read.

A part's file name holds everything that planning needs, so planning never opens an unchanged part.
"""

import csv
import io
import json
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, NamedTuple

from pixkiln.model_zoo.errors import InputError
from pixkiln.tasks.prediction.output import (
    FORMAT_VERSION,
    SUCCESS_FILE,
    DamagedSidecarError,
    Index,
    Output,
)
from pixkiln.tasks.prediction.rows import COLUMNS, TEMPORARY_ERRORS, Row
from pixkiln.tasks.runtime.text import unescape_formula, write_csv
from pixkiln.tasks.storage import store

RETRY = "retry"
MIXED = "mixed"
_OPTIONAL_COLUMNS = ("certainty", "sketch", "sha256", "scored_at")
_NUMBER_COLUMNS = ("confidence", "certainty")

_ROWS_PER_GROUP = 2**15
_ROWS_PER_FILE = 2**18


class DamagedTableError(InputError):
    def __init__(self, location: str) -> None:
        super().__init__(
            f"{location} is missing or damaged, or does not have the header, the columns and the "
            "rows that predict wrote."
        )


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
    part = Part(family, chunk_digest, _model_field(rows), attempt)
    with store.writing(f"{output.parts}/{part.name}") as draft:
        write_row_groups(draft, iter(rows))


def write_row_groups(path: Path, rows: Iterator[Row]) -> None:
    """Write all of the rows' fields, with checksums."""
    tables = _arrow_tables(Row._fields, rows)
    _write_tables(path, Row._fields, tables, compression="zstd", write_page_checksum=True)


def read_part(output: Output, part: Part) -> list[Row] | None:
    """Return the part's rows, or None if it is missing or damaged."""
    location = f"{output.parts}/{part.name}"
    try:
        tables = _read_tables(location, io.BytesIO(store.read(location) or b""))
        return [row for table in tables for row in _stored_rows(location, table)]
    except DamagedTableError:
        return None


def read_row_groups(location: str) -> Iterator[list[Row]]:
    """Read what `write_row_groups` wrote, a little at a time. Raises `DamagedTableError`."""
    return (_stored_rows(location, table) for table in _read_tables(location, _open(location)))


def _stored_rows(location: str, table: Any) -> list[Row]:
    try:
        columns = table.to_pydict()
        if "labels" not in columns:
            columns |= _columns_that_version_1_lacks(columns["label"])
        for name in _OPTIONAL_COLUMNS:
            columns.setdefault(name, [None] * len(table))
        return list(map(Row, *(columns[name] for name in Row._fields)))
    except (KeyError, UnicodeError):
        raise DamagedTableError(location) from None


def _open(location: str) -> IO[bytes]:
    file = store.describe_file(location, "")
    if not file.stamp:
        raise DamagedTableError(location)
    return store.open_file(file)


def _read_tables(location: str, stream: IO[bytes]) -> Iterator[Any]:
    """Each row group of a Parquet file, as an Arrow table."""
    import pyarrow  # pyarrow is slow to import.
    from pyarrow import parquet

    try:
        with stream:
            file = parquet.ParquetFile(stream, page_checksum_verification=True)
            for group in range(file.num_row_groups):
                yield file.read_row_group(group, use_threads=False)
    except (pyarrow.ArrowException, OSError, UnicodeError):
        raise DamagedTableError(location) from None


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
    if any(row.status in TEMPORARY_ERRORS for row in rows):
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
            write_csv(draft, COLUMNS, _cells(rows))
        elif suffix == ".jsonl":
            _write_json_lines(draft, rows)
        else:
            _write_parquet(draft, rows)


def extend_table(location: str, suffix: str, rows: Iterator[Row]) -> None:
    """Add rows to a table that `write_table` wrote. Parquet cannot be extended, so it is copied."""
    if suffix == ".parquet":
        tables = chain(
            _read_tables(location, _open(location)), _arrow_tables(COLUMNS, _cells(rows))
        )
        with store.writing(location) as draft:
            _write_tables(draft, COLUMNS, tables)
        return
    with tempfile.TemporaryDirectory() as scratch:
        write_table(f"{scratch}/rows", suffix, rows)
        with Path(scratch, "rows").open("rb") as tail:
            if suffix == ".csv":
                tail.readline()  # The header.
            store.extend(location, tail)


def _write_json_lines(path: Path, rows: Iterator[Row]) -> None:
    with path.open("w") as file:
        file.writelines(json.dumps(row.record()) + "\n" for row in rows)


def _write_parquet(path: Path, rows: Iterator[Row]) -> None:
    _write_tables(path, COLUMNS, _arrow_tables(COLUMNS, _cells(rows)))


def _cells(rows: Iterator[Row]) -> Iterator[tuple[Any, ...]]:
    return map(Row.cells, rows)


def _arrow_tables(names: Sequence[str], rows: Iterator[Sequence[Any]]) -> Iterator[Any]:
    while row_group := list(islice(rows, _ROWS_PER_GROUP)):
        yield as_arrow_table(names, row_group)


def _write_tables(path: Path, names: Sequence[str], tables: Iterable[Any], **options: Any) -> None:
    from pyarrow import parquet  # pyarrow is slow to import.

    schema = as_arrow_table(names, []).schema.with_metadata({"format_version": str(FORMAT_VERSION)})
    # pyarrow cannot open a path that is not UTF-8.
    with path.open("wb") as file, parquet.ParquetWriter(file, schema, **options) as writer:
        for table in tables:
            writer.write_table(table)


def _write_parquet_folder(output: Output, rows: Iterator[Row]) -> None:
    # Each pass also consumes the rest of one file's rows.
    write_folder(output, (chain([row], islice(rows, _ROWS_PER_FILE - 1)) for row in rows))


def folder_file_name(number: int) -> str:
    return f"part-{number:05}.parquet"


def write_folder(output: Output, files: Iterable[Iterator[Row] | None]) -> None:
    """Write each file's rows, or keep the file for None, and remove any further files.

    The success file is removed first and written last, so readers can tell a complete folder.
    """
    store.remove(output.location, [SUCCESS_FILE])
    names: list[str] = []
    for rows in files:
        names.append(folder_file_name(len(names)))
        if rows is not None:
            write_table(f"{output.location}/{names[-1]}", ".parquet", rows)

    leftover_names = set(output.published_names()) - set(names)
    store.remove(output.location, leftover_names)
    contents = {"format_version": FORMAT_VERSION, "parts": names}
    store.write(f"{output.location}/{SUCCESS_FILE}", json.dumps(contents).encode())


def read_predictions(location: str) -> Iterator[Row]:
    """The rows of any release's output, without the fields that only a sidecar has."""
    output = Output(location)
    tables = [output.location]
    if not output.suffix:
        names = (name for name in output.published_names() if name != SUCCESS_FILE)
        tables = [f"{output.location}/{name}" for name in names]
        if not tables and not output.published_names():
            raise DamagedTableError(output.location)
    for table in tables:
        try:
            yield from map(_published_row, _read_records(table, output.suffix))
        except (KeyError, TypeError, ValueError, csv.Error):
            raise DamagedTableError(table) from None


def _read_records(location: str, suffix: str) -> Iterator[dict[str, Any]]:
    if suffix not in (".csv", ".jsonl"):
        for table in _read_tables(location, _open(location)):
            yield from table.to_pylist()
        return
    with io.TextIOWrapper(_open(location), "utf-8-sig", newline="") as text:
        if suffix == ".jsonl":
            yield from (json.loads(line) for line in text if line.strip())
        else:
            yield from _read_csv(text)


def _read_csv(text: IO[str]) -> Iterator[dict[str, Any]]:
    """A spreadsheet may have saved it again, with another separator and a decimal comma."""
    header = text.readline()
    separator = max(",;\t", key=header.count)
    lines = csv.reader(chain([header], text), delimiter=separator, skipinitialspace=True)
    names = [name.strip().lower() for name in next(lines)]
    for cells in lines:
        if any(map(str.strip, cells)):
            record = {
                name: unescape_formula(cell) for name, cell in zip(names, cells, strict=False)
            }
            record["confidence"] = record["confidence"].replace(",", ".")
            yield {name: cell or None for name, cell in record.items()}


def _published_row(record: dict[str, Any]) -> Row:
    cells: dict[str, Any] = {name: record.get(name) for name in COLUMNS}
    cells |= {name: record[name] or "" for name in ("path", "model_version")}
    if record["status"] not in ("ok", "error") or "label" not in record:
        raise ValueError("This is no prediction, but maybe a row of totals.")
    if "labels" not in record and cells["label"]:
        cells["labels"] = [cells["label"]]
    for name in ("top_k", "labels"):
        if isinstance(cells[name], list):
            cells[name] = json.dumps(cells[name], ensure_ascii=False)
    if cells["confidence"] is not None:
        cells["confidence"] = float(cells["confidence"])
    return Row(**cells, stamp="", model="", run="")
