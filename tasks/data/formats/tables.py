"""Reading any table's records as rows of a path, labels, a split and a group."""

import posixpath
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from pixkiln.model_zoo.errors import InputError
from pixkiln.tasks.data.formats import cells, columns, delimited, header, label_studio, roboflow
from pixkiln.tasks.data.formats.columns import Parsed, Table, read_class_columns
from pixkiln.tasks.data.formats.delimited import cell_at
from pixkiln.tasks.data.formats.records import NO_SPLIT, LabelFile, Labels, Origin, Row
from pixkiln.tasks.data.formats.split_columns import TableSplits, read_splits
from pixkiln.tasks.data.manifest import NOT_ANNOTATED, UNTAGGED, Reason, ReasonKind
from pixkiln.tasks.runtime.text import format_list

_LEFT_OUT_STATUSES = ("ignored", "skipped")
_MANIFEST_HEADINGS = ("group", "split", "status", "reason")
_TO_LABEL_HEADINGS = ("guess", "confidence")
"""Of the table of images to label that `predict` writes. Its user may fill in only some rows."""
_SAMPLE_HEADINGS = ("sha256", "audit")
_ORIGINS = {
    ("modelversion",): Origin.PREDICTIONS,
    _TO_LABEL_HEADINGS: Origin.TO_LABEL,
    _SAMPLE_HEADINGS: Origin.SAMPLE,
    ("sha256", "copy"): Origin.TO_LABEL,
    ("sha256", "scoredat"): Origin.PREDICTIONS,
    ("sha256", "path", "image", "annotator"): Origin.TO_LABEL,  # Through Label Studio.
    ("suggested", "confidence"): Origin.REVIEW,
    ("sha256", "suggested"): Origin.REVIEW,
    ("sha256", "similarity"): Origin.REVIEW,
}
"""The headings that show a table to be pixkiln's. Its user may have deleted the other columns."""
_MAX_COLUMNS_SHOWN = 12


def read_delimited(source: LabelFile, text: str) -> Labels:
    delimiter = header.find_delimiter(text, source.spec)
    records = list(delimited.read_records(text, source.title, delimiter))
    table = header.split_header("CSV", records, source.spec)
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
    if is_roboflow and not source.spec.label_column:
        label_columns = [i for i, name in enumerate(table.header) if i != path_column and name]
    elif not source.spec.label_from:
        label_columns = columns.named_label_columns(source, table)
        is_inferred = not label_columns
    has_labels = table.column(*columns.LABEL_HEADINGS) is not None or bool(table.label_columns)
    splits = read_splits(source, table, [path_column, *label_columns], has_labels=has_labels)
    if is_inferred:
        taken = [path_column, *splits.never_labels]
        label_columns = columns.infer_label_columns(source, table, taken)
    _describe(source, table, path_column, label_columns, splits)

    if len(label_columns) > 1:
        parsed = read_class_columns(source, table, label_columns)
    else:
        parsed = list(_from_one_column(source, table, next(iter(label_columns), None)))
    is_manifest = _is_manifest(source, table)
    rows = list(_rows(source, table, path_column, label_columns, parsed, splits, is_manifest))
    is_label_studio = table.is_label_studio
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
    is_prediction = table.column("modelversion") is not None
    origins = (origin for names, origin in _ORIGINS.items() if _has_columns(table, names))
    return Labels(
        format=tool + table.format,
        rows=rows,
        has_negatives=not is_label_studio and any(row.problem is UNTAGGED for row in rows),
        is_inferred=is_inferred,
        is_own_output=is_manifest or is_prediction,
        origin=next(origins, Origin.LABEL_STUDIO if is_label_studio else Origin.USER),
        is_train_implied=splits.is_train_implied,
    )


def _has_columns(table: Table, headings: Sequence[str]) -> bool:
    return None not in map(table.column, headings)


def _describe(
    source: LabelFile, table: Table, path_column: int, labels: Sequence[int], splits: TableSplits
) -> None:
    parts = [f"images from {table.name(path_column)}"]
    if labels:
        names = format_list(map(table.name, labels), _MAX_COLUMNS_SHOWN)
        parts.append(f"labels from {'the 0 or 1 in ' if len(labels) > 1 else ''}{names}")
    if splits.columns:
        parts.append(f"splits from {format_list(map(table.name, splits.columns))}")
    for heading, content in (("group", "groups"), ("sha256", "contents")):
        index = table.column(heading)
        if index is not None and index not in (*labels, *splits.columns):
            parts.append(f"{content} from {table.name(index)}")
    source.findings.notes.append(f"{source.title}: {'; '.join(parts)}.")


def _from_one_column(source: LabelFile, table: Table, column: int | None) -> Iterator[Parsed]:
    texts = [cell_at(record.cells, column) for record in table.records]
    heading = "" if column is None else columns.plain(table.header[column])
    are_names = table.is_label_studio or (
        column in table.label_columns and not source.spec.label_separator
    )
    labels = cells.parse_labels(source, heading, set(texts), are_names=are_names)
    annotator = table.column("annotationid", "annotator")
    is_to_label = _has_columns(table, _TO_LABEL_HEADINGS) or _has_columns(table, _SAMPLE_HEADINGS)
    error = table.column("error") if table.column("modelversion") is not None else None
    for record, text in zip(table.records, texts, strict=True):
        if labels[text]:
            yield labels[text], None
            continue
        place = f"{table.unit} {record.first_line}"
        if cells.is_error_value(text):
            yield (), Reason(ReasonKind.ERROR_VALUE, {"value": text, "place": place})
        elif text:  # An empty list.
            yield (), UNTAGGED
        elif (
            is_to_label
            or cell_at(record.cells, error)
            or (annotator is not None and not cell_at(record.cells, annotator))
        ):
            yield (), NOT_ANNOTATED
        else:
            yield (), table.no_label or Reason(ReasonKind.NO_LABEL, {"place": place})


def _rows(
    source: LabelFile,
    table: Table,
    path_column: int,
    label_columns: Sequence[int],
    parsed: Sequence[Parsed],
    splits: TableSplits,
    is_manifest: bool,
) -> Iterator[Row]:
    taken = (path_column, *label_columns, *splits.columns)
    # In Label Studio's export of pixkiln's tasks, "image" is the address of the copy.
    others = (("group",), ("status",), ("sha256",), ("copy", "image"))
    group_column, status_column, sha256_column, copy_column = (
        None if index in taken else index for index in (table.column(*names) for names in others)
    )
    confidence_column = table.column("confidence")
    version_column = table.column("modelversion")
    is_annotated = table.column("annotator") is not None
    time_column = table.column("updatedat", "createdat") if is_annotated else None
    for (line, _, record), (labels, problem), split in zip(
        table.records, parsed, splits.splits, strict=True
    ):
        path = cells.stored_path(cell_at(record, path_column))
        if not path and not labels:
            continue
        place = f"{table.unit} {line}"
        status = cell_at(record, status_column)
        sha256 = cell_at(record, sha256_column)
        if is_manifest and status in _LEFT_OUT_STATUSES:
            problem = Reason(ReasonKind.MARKED_IN_TABLE, {"status": status, "place": place})
        elif not path:
            problem = Reason(ReasonKind.NO_PATH, {"place": place})
        row = Row(path, labels, split, cell_at(record, group_column), problem)
        if sha256 or split == NO_SPLIT:
            copy = label_studio.image_path(cell_at(record, copy_column))
            row = row.checked(place, sha256, copy)
        elif time_column is not None:
            row = row._replace(labelled_at=label_studio.parse_time(cell_at(record, time_column)))
        elif confidence_column is not None:
            row = row._replace(version=cell_at(record, version_column))
            with suppress(ValueError):
                confidence = cell_at(record, confidence_column).replace(",", ".")
                row = row._replace(confidence=float(confidence))
        yield row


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
    has_all_columns = _has_columns(table, _MANIFEST_HEADINGS)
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
