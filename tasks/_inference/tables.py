"""Writing rows in the formats that users read: CSV, JSON Lines, and a Parquet file or folder."""

import json
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from pixkiln.tasks._inference.output import FORMAT_VERSION, SUCCESS_FILE, Output
from pixkiln.tasks._inference.parts import as_arrow_table
from pixkiln.tasks._inference.rows import COLUMNS, Row
from pixkiln.tasks._storage import store
from pixkiln.tasks._system.text import write_csv

_ROWS_PER_GROUP = 2**15
_ROWS_PER_FILE = 2**18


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
