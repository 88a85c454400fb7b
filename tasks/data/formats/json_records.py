"""The parser for JSON and JSON Lines: a record for each image."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from pixkiln.model_zoo.errors import InputError
from pixkiln.tasks.data.filters import has_image_suffix
from pixkiln.tasks.data.formats.columns import Table
from pixkiln.tasks.data.formats.delimited import Record
from pixkiln.tasks.data.formats.records import LabelFile, NoLabelsError

_NOT_SPACE = re.compile(r"\S")
_MAX_KEYS = 2000


def load_document(source: LabelFile) -> Any:
    """The file's value. JSON Lines give a list."""
    try:
        values = list(_values(source.read_text()))
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        raise InputError(f"{source.title} is not valid JSON: {error}.") from None
    return values[0] if len(values) == 1 else values


def records_in(source: LabelFile, document: Any) -> list[dict[str, Any]]:
    """The records of a list, or of an object that wraps one list."""
    records = _unwrap(document)
    if not isinstance(records, list) or not all(isinstance(record, dict) for record in records):
        raise NoLabelsError(f"{source.title} must hold a list of objects, one for each image.")
    return records


def as_table(source: LabelFile, records: Sequence[dict[str, Any]]) -> Table:
    keys = list(dict.fromkeys(key for record in records for key in record))
    if len(keys) > _MAX_KEYS:
        raise NoLabelsError(f"The records of {source.title} have over {_MAX_KEYS} different keys.")
    rows = [
        Record(number, number, [cell_text(record.get(key)) for key in keys])
        for number, record in enumerate(records, 1)
    ]
    return Table("JSON", keys, rows, unit="record")


def cell_text(value: object) -> str:
    """A typed value as a CSV file would have it. The number 1.0 is "1", and a NaN is empty."""
    if value is None or value != value:
        return ""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value)


def _values(text: str) -> Iterator[Any]:
    decoder = json.JSONDecoder()
    start = _NOT_SPACE.search(text)
    while start:
        value, end = decoder.raw_decode(text, start.start())
        yield value
        start = _NOT_SPACE.search(text, end)


def _unwrap(document: Any) -> Any:
    if not isinstance(document, dict):
        return document
    if document and all(map(has_image_suffix, document)):
        return [{"path": path, "label": label} for path, label in document.items()]
    lists = [value for value in document.values() if isinstance(value, list) and value]
    is_wrapper = len(lists) == 1 and isinstance(lists[0][0], dict) and "annotations" not in document
    return lists[0] if is_wrapper else [document]
