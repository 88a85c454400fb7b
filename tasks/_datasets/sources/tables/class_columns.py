"""Labels from a table that has a column of 0 or 1 for each class."""

from collections.abc import Sequence
from itertools import compress

from pixkiln.model_zoo._errors import InputError
from pixkiln.tasks._datasets.reasons import NOT_ANNOTATED, UNTAGGED, Reason, ReasonKind
from pixkiln.tasks._datasets.sources.names import label_set
from pixkiln.tasks._datasets.sources.records import LabelFile
from pixkiln.tasks._datasets.sources.tables.cells import flag_value, is_error_value
from pixkiln.tasks._datasets.sources.tables.columns import Table
from pixkiln.tasks._datasets.sources.tables.delimited import cell_at
from pixkiln.tasks._system.text import format_list

Parsed = tuple[tuple[str, ...], Reason | None]
"""A record's labels, and the reason if it has none."""


def read_class_columns(source: LabelFile, table: Table, columns: Sequence[int]) -> list[Parsed]:
    """An empty cell means 0. But in a table that writes its zeros, an empty row is unlabelled."""
    names = [table.header[index].strip() or str(index + 1) for index in columns]
    flags = {text: flag_value(text) for index in columns for text in set(table.values(index))}
    writes_zeros = any(text and flag is False for text, flag in flags.items())
    parsed: list[Parsed] = []
    partly_empty = []
    for record in table.records:
        place = f"{table.unit} {record.first_line}"
        cells = [cell_at(record.cells, index) for index in columns]
        values = [flags[text] for text in cells]
        if None in values:
            name, text = names[values.index(None)], cells[values.index(None)]
            if not is_error_value(text):
                raise InputError(
                    f'{source.title}, {place}: "{name}" is "{text}". With several label columns, '
                    "each must hold 0 or 1."
                )
            parsed.append(((), Reason(ReasonKind.ERROR_VALUE, {"value": text, "place": place})))
        elif writes_zeros and not any(cells):
            parsed.append(((), NOT_ANNOTATED))
        else:
            labels = label_set(*compress(names, values))
            parsed.append((labels, None if labels else UNTAGGED))
            if writes_zeros and not all(cells):
                partly_empty.append(place)
    if partly_empty:
        source.findings.warnings.append(
            f"{source.title}: empty label cells count as 0, on {format_list(partly_empty)}."
        )
    return parsed
