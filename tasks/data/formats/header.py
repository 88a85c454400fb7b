"""Finding a table's header below any title rows, or that it has none, and a text's delimiter."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice

from pixkiln.model_zoo.errors import InputError
from pixkiln.tasks.config.specs import DatasetSpec
from pixkiln.tasks.data.filters import has_image_suffix
from pixkiln.tasks.data.formats import columns
from pixkiln.tasks.data.formats.columns import Table
from pixkiln.tasks.data.formats.delimited import Record, cell_at, read_records

_DELIMITERS = ",;\t| "
_MAX_HEADER_ROW = 30
_SAMPLE_ROWS = 100
_SAMPLE_CHARACTERS = 2**20


def find_delimiter(text: str, spec: DatasetSpec) -> str:
    """The one that reveals known headings or, without those, gives most rows the same width."""
    scores = {}
    for delimiter in _DELIMITERS:
        records = []
        with suppress(InputError):  # A quote may seem open only because the delimiter is wrong.
            for record in read_records(text[:_SAMPLE_CHARACTERS], "", delimiter):
                records.append(record)
                if len(records) == _SAMPLE_ROWS:
                    break
        known = max(_known_headings(records, spec), default=0)
        _, rows_of_that_width = _usual_width(records)
        # A title and a label may hold spaces too, so any other delimiter that works comes first.
        works = rows_of_that_width * 2 > sum(bool(record.cells) for record in records)
        scores[delimiter] = (known * (works or delimiter != " "), works)
    return max(_DELIMITERS, key=scores.__getitem__)


def split_header(kind: str, records: Sequence[Record], spec: DatasetSpec) -> Table:
    """A table whose records are the rows below the header, without empty rows and its repeats."""
    records = [record for record in records if any(map(str.strip, record.cells))]
    known = _known_headings(records, spec)
    width, _ = _usual_width(records[:_SAMPLE_ROWS])
    if any(known):
        start = known.index(max(known))
    else:
        widths = [_filled_width(record.cells) for record in records[:_SAMPLE_ROWS]]
        start = widths.index(width) if width in widths else 0
        if not records or _is_data(records[start], records[start + 1 :]):
            return Table(kind, [""] * width, records[start:])
    header = records[start].cells
    return Table(kind, header, [row for row in records[start + 1 :] if row.cells != header])


def _known_headings(records: Sequence[Record], spec: DatasetSpec) -> list[int]:
    """For each of the first rows: 2 if it names the paths and the labels, and 1 if one of them."""
    given_paths = [spec.path_column] if spec.path_column else []
    path_headings = [*given_paths, *columns.PATH_HEADINGS, *columns.ID_HEADINGS]
    label_headings = [*(spec.label_column or ()), *columns.LABEL_HEADINGS]
    counts = []
    for record in islice(records, _MAX_HEADER_ROW):
        names = {columns.plain(cell) for cell in record.cells if not cell.strip().isdecimal()}
        has_path = any(columns.plain(heading) in names for heading in path_headings)
        has_label = any(columns.plain(heading) in names for heading in label_headings)
        is_header = _filled_width(record.cells) > 1 and not _names_an_image(record)
        counts.append(has_path + has_label if is_header else 0)
    return counts


def _usual_width(records: Sequence[Record]) -> tuple[int, int]:
    """The most common number of cells above one, and how many rows have it."""
    widths = Counter(_filled_width(record.cells) for record in records)
    return next(((width, rows) for width, rows in widths.most_common() if width > 1), (1, 0))


def _filled_width(cells: Sequence[str]) -> int:
    return max((index for index, cell in enumerate(cells, 1) if cell.strip()), default=0)


def _names_an_image(record: Record) -> bool:
    return any(has_image_suffix(cell.strip()) for cell in record.cells)


def _is_data(first: Record, others: Sequence[Record]) -> bool:
    """A heading is no file name, and does not occur again in its column, as a label does."""
    if _names_an_image(first):
        return True
    return any(
        cell.strip() and cell.strip() == cell_at(other.cells, index)
        for other in others
        if other.cells != first.cells
        for index, cell in enumerate(first.cells)
    )
