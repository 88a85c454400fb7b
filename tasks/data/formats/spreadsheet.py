"""The parser for Excel workbooks. A formula gives the value that was last saved for it."""

import io
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

from pixkiln.model_zoo.errors import InputError
from pixkiln.tasks.data.formats.delimited import Record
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


def read_workbook(source: LabelFile) -> Labels:
    """Read the first sheet that has labels, or all of them if they are named after splits."""
    sheets = {}
    errors = []
    for name, records in _load_sheets(source).items():
        sheet = replace(source, title=f'{source.title}, sheet "{name}"', findings=Findings())
        table = replace(split_header("Excel workbook", records, source.spec), unit="row")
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


def _load_sheets(source: LabelFile) -> dict[str, list[Record]]:
    import openpyxl  # Slow to import. It refuses XML entities because defusedxml is installed.

    content = io.BytesIO(source.read_bytes())
    try:
        with zipfile.ZipFile(content) as archive:
            guard = SizeGuard(source.title, source.file.size, source.limits)
            for member in archive.infolist():
                guard.add(member.filename, member.file_size)
        with (
            warnings.catch_warnings(action="ignore"),  # About styles and extensions.
            closing(openpyxl.load_workbook(content, read_only=True, data_only=True)) as workbook,
        ):
            visible = [sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"]
            # A few cells far apart make a small file and a huge table, so empty cells count too.
            guard = SizeGuard(source.title, source.file.size, source.limits)
            return {sheet.title: list(_records(sheet, guard)) for sheet in visible}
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
