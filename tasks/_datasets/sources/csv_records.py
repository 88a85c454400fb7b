"""Splitting CSV text into rows that know their lines, and noticing a quote that never closes."""

import csv
import io
from collections.abc import Iterator
from typing import NamedTuple

from pixkiln.model_zoo._errors import InputError

QUOTE_REMEDY = 'Remove the quote, or close it. Inside quotes, write a quote as "".'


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
