"""Rows, written as the files that users read."""

import json
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from pixkiln.tasks._inference.output import FORMAT_VERSION, MARKER, Output
from pixkiln.tasks._inference.parts import as_table
from pixkiln.tasks._inference.rows import COLUMNS, Row
from pixkiln.tasks._storage import store
from pixkiln.tasks._system.text import write_csv

_GROUP_ROWS, _FILE_ROWS = 2**15, 2**18


def write_rows(output: Output, rows: Iterator[Row]) -> None:
    if not output.suffix:
        _write_folder(output, rows)
        return
    with store.writing(output.location) as draft:
        if output.suffix == ".csv":
            write_csv(draft, COLUMNS, map(Row.cells, rows))
        elif output.suffix == ".jsonl":
            with draft.open("w") as file:
                file.writelines(json.dumps(row.record()) + "\n" for row in rows)
        else:
            _write_parquet(draft, rows)


def _write_parquet(path: Path, rows: Iterator[Row]) -> None:
    from pyarrow import parquet

    schema = as_table(COLUMNS, ()).schema.with_metadata({"format_version": str(FORMAT_VERSION)})
    with parquet.ParquetWriter(path, schema) as writer:
        while group := [row.cells() for row in islice(rows, _GROUP_ROWS)]:
            writer.write_table(as_table(COLUMNS, group))


def _write_folder(output: Output, rows: Iterator[Row]) -> None:
    names: list[str] = []
    for first in rows:
        if not names:
            store.remove(output.location, [MARKER])
        names.append(f"part-{len(names):05}.parquet")
        with store.writing(f"{output.location}/{names[-1]}") as draft:
            _write_parquet(draft, chain([first], islice(rows, _FILE_ROWS - 1)))
    store.remove(output.location, set(output.published_names()) - set(names))
    marker = {"format_version": FORMAT_VERSION, "parts": names}
    store.write(f"{output.location}/{MARKER}", json.dumps(marker).encode())
