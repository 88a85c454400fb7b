"""Splitting CSV text into rows that know their lines, and noticing a quote that never closes."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from pixkiln.model_zoo.errors import InputError

QUOTE_REMEDY = 'Remove the quote, or close it. Inside quotes, write a quote as "".'
_ESCAPED_FORMULAS = ("'=", "'+", "'-", "'@")  # With the apostrophe that `write_csv` adds.


class Record(NamedTuple):
    """The cells of one row. A quoted cell can make it span several lines."""

    first_line: int
    last_line: int
    cells: list[str]


def read_records(text: str, location: str, delimiter: str) -> Iterator[Record]:
    """csv's strict mode would also refuse harmless cells, such as `"big" crack`."""
    # With these line ends, the last record is empty unless a quote is still open.
    reader = csv.reader(io.StringIO(text + "\n\n"), delimiter=delimiter, skipinitialspace=True)
    record = Record(0, 0, [])
    try:
        for cells in reader:
            record = Record(record.last_line + 1, reader.line_num, cells)
            yield record
    except csv.Error:
        raise InputError(
            f"{location}, line {record.last_line + 1} has a cell of over "
            f"{csv.field_size_limit():,} characters, or a quote that is not closed. {QUOTE_REMEDY}"
        ) from None
    if record.cells:
        raise InputError(
            f"{location}, line {record.first_line} opens a quote that is not closed. {QUOTE_REMEDY}"
        )


def enclosed_paths(records: Iterable[Record], delimiter: str, path_column: int) -> dict[str, int]:
    """What would be other rows' paths if a cell of several lines came from two stray quotes."""
    paths = {}
    for first_line, last_line, cells in records:
        if last_line > first_line:
            for line in delimiter.join(cells).split("\n"):
                path = cell_at(line.split(delimiter), path_column)
                if path and delimiter in line and path != cell_at(cells, path_column):
                    paths[path] = first_line
    return paths


def cell_at(cells: Sequence[str], index: int | None) -> str:
    """The cell's text without outer spaces. Empty if the row has no such column."""
    if index is None or index >= len(cells):
        return ""
    text = cells[index].strip()
    return text[1:] if text.startswith(_ESCAPED_FORMULAS) else text
