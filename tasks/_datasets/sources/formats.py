"""The formats of label files. To add one, write its reader and add a line to `READERS`."""

import posixpath
from collections.abc import Callable
from dataclasses import replace

from pixkiln.tasks._datasets.sources import cvat, label_studio, parquet
from pixkiln.tasks._datasets.sources.records import LabelFile, Labels
from pixkiln.tasks._datasets.sources.tables import json_records, reader, split_columns, spreadsheet
from pixkiln.tasks._system.text import format_list


def _read_json(source: LabelFile) -> Labels:
    records = json_records.load_records(source)
    if not label_studio.is_export(records):
        return reader.read_table(source, json_records.as_table(records))
    # The data of the tasks has the columns of the table that they were imported from.
    data: list[dict[str, object]] = [
        record["data"] if isinstance(record.get("data"), dict) else {} for record in records
    ]
    table = replace(json_records.as_table(data), unit="task")
    splits = split_columns.read_splits(source, table, (), has_labels=True)
    labels = label_studio.read_tasks(source, records, splits.splits)
    if splits.columns:
        source.findings.notes.append(f"Splits from {format_list(map(table.name, splits.columns))}.")
    return replace(labels, is_train_implied=splits.is_train_implied)


READERS: dict[str, Callable[[LabelFile], Labels]] = {
    ".csv": reader.read_delimited,
    ".tsv": reader.read_delimited,
    ".txt": reader.read_delimited,
    ".xlsx": spreadsheet.read_workbook,
    ".json": _read_json,
    ".jsonl": _read_json,
    ".ndjson": _read_json,
    ".xml": cvat.read_annotations,
    ".parquet": parquet.read_label_table,
}
"""The reader for each lower-case suffix. It returns a row for each image, and opens no image."""


def suffix_of(name: str) -> str:
    return posixpath.splitext(name)[1].lower()


def is_label_file(name: str) -> bool:
    return suffix_of(name) in READERS


def read_labels(source: LabelFile) -> Labels:
    return READERS[suffix_of(source.file.name)](source)
