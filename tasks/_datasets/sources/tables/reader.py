"""Reading any table's records as rows of a path, labels, a split and a group."""

import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import replace

from pixkiln.model_zoo._errors import InputError, suggest
from pixkiln.tasks._datasets.manifest import SPLITS
from pixkiln.tasks._datasets.reasons import NOT_ANNOTATED, UNTAGGED, Reason, ReasonKind
from pixkiln.tasks._datasets.sources import label_studio, roboflow
from pixkiln.tasks._datasets.sources.names import SPLIT_NAMES
from pixkiln.tasks._datasets.sources.records import LabelFile, Labels, Row
from pixkiln.tasks._datasets.sources.tables import cells, columns, delimited, header
from pixkiln.tasks._datasets.sources.tables.class_columns import Parsed, read_class_columns
from pixkiln.tasks._datasets.sources.tables.columns import Table
from pixkiln.tasks._datasets.sources.tables.delimited import cell_at
from pixkiln.tasks._system.text import format_list

_LEFT_OUT_STATUSES = ("ignored", "skipped")
_MANIFEST_HEADINGS = ("group", "split", "status", "reason")
_TO_LABEL_HEADINGS = ("guess", "confidence")
"""Of the table of images to label that `predict` writes. Its user may fill in only some rows."""
_MAX_COLUMNS_SHOWN = 12


def read_delimited(source: LabelFile) -> Labels:
    text = source.read_text()
    delimiter = header.find_delimiter(text, source.params)
    records = list(delimited.read_records(text, source.title, delimiter))
    table = header.split_header("CSV", records, source.params)
    path_column = columns.choose_path_column(source, table)
    enclosed = delimited.enclosed_paths(records, delimiter, path_column)
    for record in table.records:
        if not enclosed and any(map(str.strip, record.cells[len(table.header) :])):
            raise InputError(
                f"{source.title}, line {record.first_line} has more cells than the header. "
                f'Put a value that holds "{delimiter}" in double quotes.'
            )
    return replace(read_table(source, table), enclosed_paths=enclosed)


def read_table(source: LabelFile, table: Table) -> Labels:
    path_column = columns.choose_path_column(source, table)
    is_roboflow = posixpath.basename(source.file.name) == roboflow.CLASSES_FILE
    label_columns: list[int] = []
    is_inferred = False
    if is_roboflow and not source.params.label_column:
        label_columns = [i for i, name in enumerate(table.header) if i != path_column and name]
    elif not source.params.label_from:
        label_columns = columns.named_label_columns(source, table)
        is_inferred = not label_columns
        label_columns = label_columns or columns.infer_label_columns(source, table, path_column)
    _describe(source, table, path_column, label_columns)

    if len(label_columns) > 1:
        parsed = read_class_columns(source, table, label_columns)
    else:
        parsed = list(_from_one_column(source, table, next(iter(label_columns), None)))
    is_manifest = _is_manifest(source, table)
    rows = list(_rows(source, table, path_column, label_columns, parsed, is_manifest))
    is_label_studio = table.column("annotator", "annotationid") is not None and (
        table.column("annotationid", "choice") is not None
    )
    if is_label_studio:
        rows = label_studio.combine_annotations(source, map(_as_annotation, rows))
    elif is_roboflow:
        rows = list(map(roboflow.without_placeholder, rows))
    elif is_inferred and len(label_columns) == 1 and any(table.header):
        source.findings.warnings.append(
            f"{source.title} has no column with a usual name for labels, so "
            f"{table.name(label_columns[0])} was used. Confirm that with --label-column."
        )
    tool = "Label Studio " if is_label_studio else "Roboflow " if is_roboflow else ""
    return Labels(
        format=tool + table.format,
        rows=rows,
        has_negatives=not is_label_studio and any(row.problem is UNTAGGED for row in rows),
        is_inferred=is_inferred,
        is_own_output=is_manifest or table.column("modelversion") is not None,
    )


def _describe(source: LabelFile, table: Table, path_column: int, labels: Sequence[int]) -> None:
    parts = [f"images from {table.name(path_column)}"]
    if labels:
        names = format_list(map(table.name, labels), _MAX_COLUMNS_SHOWN)
        parts.append(f"labels from {'the 0 or 1 in ' if len(labels) > 1 else ''}{names}")
    for field in ("split", "group"):
        index = table.column(field)
        if index is not None and index not in labels:
            parts.append(f"{field}s from {table.name(index)}")
    source.findings.notes.append(f"{source.title}: {'; '.join(parts)}.")


def _from_one_column(source: LabelFile, table: Table, column: int | None) -> Iterator[Parsed]:
    texts = [cell_at(record.cells, column) for record in table.records]
    # Where the format lists the classes, a heading such as "labels" is no reason to split a name.
    heading = ""
    if column is not None and column not in table.label_columns:
        heading = columns.plain(table.header[column])
    labels = cells.parse_labels(source, heading, set(texts))
    annotator = table.column("annotationid", "annotator")
    is_to_label = None not in map(table.column, _TO_LABEL_HEADINGS)
    for record, text in zip(table.records, texts, strict=True):
        if labels[text]:
            yield labels[text], None
            continue
        place = f"{table.unit} {record.first_line}"
        if cells.is_error_value(text):
            yield (), Reason(ReasonKind.ERROR_VALUE, {"value": text, "place": place})
        elif text:  # An empty list.
            yield (), UNTAGGED
        elif is_to_label or (annotator is not None and not cell_at(record.cells, annotator)):
            yield (), NOT_ANNOTATED
        else:
            yield (), table.no_label or Reason(ReasonKind.NO_LABEL, {"place": place})


def _rows(
    source: LabelFile,
    table: Table,
    path_column: int,
    label_columns: Sequence[int],
    parsed: Sequence[Parsed],
    is_manifest: bool,
) -> Iterator[Row]:
    split_column, group_column, status_column = (
        None if index in label_columns else index
        for index in map(table.column, ("split", "group", "status"))
    )
    for (line, _, record), (labels, problem) in zip(table.records, parsed, strict=True):
        path = cell_at(record, path_column)
        if not path and not labels:
            continue
        split_text = cell_at(record, split_column)
        split = SPLIT_NAMES.get(split_text.lower(), "")
        if split_text and not split:
            raise InputError(
                f'{source.title}, {table.unit} {line}: "{split_text}" is not a split.'
                f"{suggest(split_text, SPLITS)}"
            )
        status = cell_at(record, status_column)
        if is_manifest and status in _LEFT_OUT_STATUSES:
            place = f"{table.unit} {line}"
            problem = Reason(ReasonKind.MARKED_IN_TABLE, {"status": status, "place": place})
        elif not path:
            problem = Reason(ReasonKind.NO_PATH, {"place": f"{table.unit} {line}"})
        yield Row(path, labels, split, cell_at(record, group_column), problem)


def _as_annotation(row: Row) -> Row:
    is_empty = row.problem is not None and row.problem.allows_negative
    return row._replace(
        path=label_studio.image_path(row.path), problem=UNTAGGED if is_empty else row.problem
    )


def _is_manifest(source: LabelFile, table: Table) -> bool:
    """Whether the status column is pixkiln's. The user may have deleted some other columns."""
    status_column = table.column("status")
    if status_column is None:
        return False
    statuses = table.values(status_column)
    has_all_columns = None not in map(table.column, _MANIFEST_HEADINGS)
    has_our_values = "used" in statuses and set(statuses) <= {"used", *_LEFT_OUT_STATUSES, ""}
    if has_all_columns or has_our_values:
        return True
    marked = sum(status in _LEFT_OUT_STATUSES for status in statuses)
    if marked:
        source.findings.warnings.append(
            f"{source.title} is not a manifest from pixkiln, so its {marked} row(s) with the "
            'status "ignored" or "skipped" are used like the others. Delete a row to leave it out.'
        )
    return False
