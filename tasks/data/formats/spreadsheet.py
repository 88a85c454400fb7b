"""The parser for Excel workbooks. A formula gives the value that was last saved for it."""

import io
import re
import warnings
import zipfile
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from operator import attrgetter
from typing import Any, NamedTuple

from pixkiln.model_zoo.errors import InputError
from pixkiln.tasks.data.formats.delimited import Record, cell_at
from pixkiln.tasks.data.formats.header import split_header
from pixkiln.tasks.data.formats.json_records import cell_text
from pixkiln.tasks.data.formats.records import (
    Findings,
    LabelFile,
    Labels,
    NoLabelsError,
    splits_among,
)
from pixkiln.tasks.data.formats.tables import read_table
from pixkiln.tasks.runtime.text import format_list
from pixkiln.tasks.storage.archives import SizeGuard

_MAX_ROWS = 2**20  # Excel's own limit.
_BYTES_PER_CELL = 8
_MERGED = re.compile(rb"""mergeCell\s+ref=["']([A-Z]{1,3}\d{1,7}:[A-Z]{1,3}\d{1,7})""")


class _Merged(NamedTuple):
    """A range of cells, of which only the first holds the value. All count from 1."""

    first_column: int
    first_row: int
    last_column: int
    last_row: int


def read_workbook(source: LabelFile) -> Labels:
    """Read the first sheet that has labels, or all of them if they are named after splits."""
    sheets = {}
    errors = []
    for name, (records, merged) in _load_sheets(source).items():
        sheet = replace(source, title=f'{source.title}, sheet "{name}"', findings=Findings())
        table = replace(split_header("Excel workbook", records, source.spec), unit="row")
        _fill_down(table.records, merged, SizeGuard(source.title, source.file.size, source.limits))
        try:
            sheets[name] = (read_table(sheet, table), sheet.findings)
        except NoLabelsError as error:
            errors.append((len(records), error))
    if not sheets:
        no_sheet = (0, NoLabelsError(f"{source.title} has no visible sheet."))
        raise max(errors, key=lambda item: item[0], default=no_sheet)[1]

    splits = splits_among(sheets)
    if len(splits) < 2:
        splits = {min(sheets, key=lambda name: sheets[name][0].is_inferred): ""}
        splits |= dict.fromkeys(_continuations(sheets, next(iter(splits))), "")
    unread = [f'"{name}"' for name in sheets if name not in splits]
    if unread:
        source.findings.warnings.append(
            f"{source.title} also has labels on the sheet(s) {format_list(unread)}, which were not "
            "read. Put all rows on one sheet."
        )
    rows = []
    for name, split in splits.items():
        labels, findings = sheets[name]
        source.findings.add(findings)
        rows += [row._replace(split=labels.split_of(row, split)) for row in labels.rows]
    has_negatives = any(sheets[name][0].has_negatives for name in splits)
    return replace(labels, rows=rows, has_negatives=has_negatives)


def _continuations(sheets: dict[str, tuple[Labels, Findings]], first: str) -> list[str]:
    """The sheets that give other images some of the same classes, as one for each week would."""
    paths = {row.path for row in sheets[first][0].rows}
    classes = {name for row in sheets[first][0].rows for name in row.labels}
    names = []
    for name, (labels, _) in sheets.items():
        own_paths = {row.path for row in labels.rows}
        shares_a_class = any(classes.intersection(row.labels) for row in labels.rows)
        if shares_a_class and paths.isdisjoint(own_paths):
            names.append(name)
            paths |= own_paths
    return names


def _fill_down(records: Sequence[Record], merged: Sequence[_Merged], guard: SizeGuard) -> None:
    """A merged cell's value is that of all its rows. Titles and headings are not in `records`."""
    for column, first_row, _, last_row in merged:
        start = bisect_left(records, first_row, key=attrgetter("first_line"))
        rows = records[start : bisect_right(records, last_row, key=attrgetter("first_line"))]
        guard.add(f"row {first_row}", len(rows) * column * _BYTES_PER_CELL, header_bytes=0)
        if rows and rows[0].first_line == first_row and cell_at(rows[0].cells, column - 1):
            for _, _, cells in rows[1:]:
                cells.extend([""] * (column - len(cells)))
                cells[column - 1] = rows[0].cells[column - 1]


def _load_sheets(source: LabelFile) -> dict[str, tuple[list[Record], list[_Merged]]]:
    # Slow to import. It refuses XML entities because defusedxml is installed.
    from openpyxl.reader.excel import ExcelReader
    from openpyxl.utils import range_boundaries

    content = io.BytesIO(source.read_bytes())
    try:
        with zipfile.ZipFile(content) as archive:
            guard = SizeGuard(source.title, source.file.size, source.limits)
            for member in archive.infolist():
                guard.add(member.filename, member.file_size)
        reader = ExcelReader(content, read_only=True, data_only=True)
        with warnings.catch_warnings(action="ignore"), closing(reader.archive):  # About styles.
            reader.read()
            paths = {sheet.name: part.target for sheet, part in reader.parser.find_sheets()}
            # A few cells far apart make a small file and a huge table, so empty cells count too.
            guard = SizeGuard(source.title, source.file.size, source.limits)
            sheets = {}
            for sheet in reader.wb.worksheets:
                if sheet.sheet_state == "visible":
                    # A sheet that is read as a stream does not give its merged ranges.
                    ranges = _MERGED.findall(reader.archive.read(paths[sheet.title]))
                    merged = [_Merged(*range_boundaries(each.decode())) for each in ranges]
                    sheets[sheet.title] = list(_records(sheet, guard)), merged
            return sheets
    except InputError:
        raise
    except Exception as error:  # openpyxl has no error class for a damaged workbook.
        detail = str(error).partition("\n")[0].rstrip(".")
        raise InputError(f"{source.title} is not a valid .xlsx workbook ({detail}).") from None


def _records(sheet: Any, guard: SizeGuard) -> Iterator[Record]:
    sheet.reset_dimensions()  # Some programs store a wrong size, which would cut the table short.
    for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
        if number > _MAX_ROWS:
            raise ValueError(f"it has over {_MAX_ROWS:,} rows")
        if values:
            guard.add(f"row {number}", len(values) * _BYTES_PER_CELL, header_bytes=0)
            yield Record(number, number, [cell_text(value) for value in values])
