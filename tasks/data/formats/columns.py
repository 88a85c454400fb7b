"""Deciding which columns of a table hold the paths and the labels, or a 0 or 1 for each class."""

import re
import shlex
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import compress

from pixkiln.model_zoo.errors import InputError
from pixkiln.tasks.data.filters import has_image_suffix
from pixkiln.tasks.data.formats.cells import flag_value, is_error_value, is_minus_one
from pixkiln.tasks.data.formats.delimited import Record, cell_at
from pixkiln.tasks.data.formats.records import LabelFile, NoLabelsError, label_set, split_named
from pixkiln.tasks.data.manifest import NOT_ANNOTATED, UNTAGGED, Reason, ReasonKind
from pixkiln.tasks.runtime.text import format_list

# The headings that each field may have, in order of preference and as `plain` spells them.
PATH_HEADINGS = ("path", "filepath", "imagepath", "filename", "file", "image")
ID_HEADINGS = ("imageid", "imagename", "imgid", "imgname", "img", "idcode", "id")
LABEL_HEADINGS = (
    *("label", "class", "category", "labels", "target", "choice", "tags", "classname"),
    *("groundtruth", "groundtruthlabel"),
)
_NEVER_LABELS = {
    *("", "id", "group", "split", "status", "reason", "sha256"),
    *("note", "notes", "comment", "comments", "remarks"),
    *("annotator", "annotationid", "createdat", "updatedat", "leadtime", "agreement"),
}
_NO_ANSWERS = {*_NEVER_LABELS, "path", "image", "copy", "history", "stamp"}
"""In Label Studio's tables, which have a task's data beside its annotation."""
_ABOUT_THE_SUBJECT = re.compile(
    r"(patient|subject|study|series)(id|sex|gender|age)?|sex|gender|age|(study)?date|site|scanner"
    r"|view(position)?|frontallateral|appa|(image)?(width|height)"
)
_SAMPLE_ROWS = 100
_MAX_SLIP_SHARE = 0.2
_MAX_COLUMNS_SHOWN = 20
_MAX_EXAMPLE_LENGTH = 40

Parsed = tuple[tuple[str, ...], Reason | None]
"""A record's labels, and the reason if it has none."""


@dataclass(frozen=True)
class Table:
    """Any kind of table, with its cells as text."""

    format: str
    header: list[str]
    """Each heading is empty if the table has no header."""
    records: Sequence[Record]
    unit: str = "line"
    """What the records' numbers count."""
    path_column: int | None = None
    """Set if the format itself says which column it is."""
    label_columns: list[int] = field(default_factory=list)
    """The columns that the format marks as labels."""
    no_label: Reason | None = None
    """What an empty label means, in a format where it is not a mistake."""

    def column(self, *headings: str) -> int | None:
        """The index of the first of these headings that the table has."""
        names = [plain(heading) for heading in self.header]
        return next((names.index(heading) for heading in headings if heading in names), None)

    @property
    def is_label_studio(self) -> bool:
        has_annotator = self.column("annotator") is not None
        return self.column("annotationid") is not None or (
            has_annotator and self.column("choice") is not None
        )

    def values(self, index: int, limit: int | None = None) -> list[str]:
        return [cell_at(record.cells, index) for record in self.records[:limit]]

    def name(self, index: int) -> str:
        heading = self.header[index].strip()
        return f'"{heading}"' if heading else f"column {index + 1}"


def plain(heading: str) -> str:
    """Case, spaces and punctuation in a heading do not count."""
    return re.sub(r"[\W_]", "", heading.lower())


def find_column(header: Sequence[str], wanted: str) -> int | None:
    """The index of a column that the user named, by its heading or by its number from 1."""
    exact = [heading.strip() for heading in header]
    if wanted in exact:
        return exact.index(wanted)
    if re.fullmatch(r"[0-9]{1,6}", wanted):
        return int(wanted) - 1 if 1 <= int(wanted) <= len(header) else None
    names = [plain(heading) for heading in header]
    return names.index(plain(wanted)) if plain(wanted) and plain(wanted) in names else None


def choose_path_column(source: LabelFile, table: Table) -> int:
    if table.path_column is not None:
        return table.path_column
    if source.spec.path_column:
        return _named_columns(source, table, [source.spec.path_column])[0]
    with_file_names = [
        index
        for index in range(len(table.header))
        if any(map(has_image_suffix, table.values(index, _SAMPLE_ROWS)))
    ]
    only_file_names = with_file_names[0] if len(with_file_names) == 1 else None
    for index in (table.column(*PATH_HEADINGS), only_file_names, table.column(*ID_HEADINGS)):
        if index is not None:
            return index
    raise _unclear(source, table, "Name the images' column, as in --path-column 1")


def named_label_columns(source: LabelFile, table: Table) -> list[int]:
    """The label columns that the user, the format or a usual heading names."""
    wanted = source.spec.label_column
    if wanted:
        if len(wanted) == 1 and find_column(table.header, wanted[0]) is None:
            wanted = [name.strip() for name in wanted[0].split(",")]
        return _named_columns(source, table, wanted)
    if table.is_label_studio:
        return [_answer_column(source, table)]
    by_heading = table.column(*LABEL_HEADINGS)
    is_multi_label = source.spec.multi_label or source.multi_label_classes
    if is_multi_label and table.column("modelversion") is not None:
        by_heading = table.column("labels", *LABEL_HEADINGS)  # A prediction's label is only one.
    if len(table.label_columns) > 1 and by_heading not in table.label_columns:
        raise _unclear_labels(source, table, table.label_columns[:1])
    if len(table.label_columns) == 1:
        return table.label_columns
    return [] if by_heading is None else [by_heading]


def _answer_column(source: LabelFile, table: Table) -> int:
    """A column such as "label" may have been imported with the tasks, and hold the old labels."""
    usual = table.column("choice", "taxonomy")
    if usual is not None:
        return usual
    annotation = table.column("annotationid")
    unanswered = [cells for _, _, cells in table.records if not cell_at(cells, annotation)]
    possible = []
    for index, heading in enumerate(table.header):
        values = set(table.values(index)) - {""}
        is_data = (
            plain(heading) in _NO_ANSWERS
            or index == choose_path_column(source, table)
            or any(cell_at(cells, index) for cells in unanswered)
            or any(map(has_image_suffix, values))
            or (len(values) > 1 and all(map(split_named, values)))
            or len(values) == len(table.records) > _SAMPLE_ROWS
        )
        if values and not is_data:
            possible.append(index)
    if len(possible) == 1:
        return possible[0]
    possible.sort(key=lambda index: plain(table.header[index]) in LABEL_HEADINGS)
    raise _unclear_labels(source, table, possible[:1])


def infer_label_columns(source: LabelFile, table: Table, taken: Collection[int]) -> list[int]:
    """The other columns, if they all hold 0 or 1, or the only other one, if its values repeat.

    Beside columns of 0 or 1, those that describe a patient or the image do not count.
    """
    has_header = any(table.header)
    others = [
        index
        for index, heading in enumerate(table.header)
        if index not in taken and not (has_header and plain(heading) in _NEVER_LABELS)
    ]
    counts = {index: Counter(filter(None, table.values(index))) for index in others}
    flags = [index for index in others if _mostly_flags(counts[index])]
    findings = [i for i in others if not _ABOUT_THE_SUBJECT.fullmatch(plain(table.header[i]))]
    if has_header and len(others) > 1 and flags == others:
        return others
    if has_header and len(findings) > 1 and set(findings) <= set(flags):
        return findings
    repeating = [index for index in others if 0 < len(counts[index]) <= len(table.records) / 2]
    if len(others) == 1 and repeating:
        return others
    likely = flags if has_header and len(flags) > 1 else (repeating or others)[:1]
    raise _unclear_labels(source, table, likely)


def _mostly_flags(counts: Counter[str]) -> bool:
    """A slip in a few cells is later reported with its line."""
    unclear = sum(n for t, n in counts.items() if flag_value(t) is None and not is_minus_one(t))
    return unclear <= _MAX_SLIP_SHARE * counts.total()


def _named_columns(source: LabelFile, table: Table, wanted: Iterable[str]) -> list[int]:
    indices = []
    for name in wanted:
        index = find_column(table.header, name)
        if index is None:
            raise _unclear(source, table, f'None of them is "{name}"')
        indices.append(index)
    return list(dict.fromkeys(indices))


def _unclear_labels(source: LabelFile, table: Table, likely: Sequence[int]) -> NoLabelsError:
    if not likely:
        return _unclear(
            source,
            table,
            "None holds labels. For labels in paths, give --label-from, "
            "or name a column with --label-column",
        )
    names = [table.header[index].strip() or str(index + 1) for index in likely]
    flags = " ".join(f"--label-column {shlex.quote(name)}" for name in names[:_MAX_COLUMNS_SHOWN])
    return _unclear(source, table, f"Name the label column(s), as in {flags}")


def _unclear(source: LabelFile, table: Table, remedy: str) -> NoLabelsError:
    if not table.records:
        return NoLabelsError(f"{source.title} has no rows.")
    columns = []
    for index, heading in enumerate(table.header):
        example = cell_at(table.records[0].cells, index)[:_MAX_EXAMPLE_LENGTH]
        name = f' "{heading.strip()[:_MAX_EXAMPLE_LENGTH]}"' if heading.strip() else ""
        columns.append(f"{index + 1}{name} ({example or 'empty'})")
    return NoLabelsError(
        f"{source.title} has the columns {format_list(columns, _MAX_COLUMNS_SHOWN)}. {remedy}."
    )


def read_class_columns(source: LabelFile, table: Table, columns: Sequence[int]) -> list[Parsed]:
    """An empty cell means 0. But in a table that writes its zeros, an empty row is unlabelled.

    -1 means uncertain, as in CheXpert. In a table of only 1 and -1, such as CelebA's, it means 0.
    """
    names = [table.header[index].strip() or str(index + 1) for index in columns]
    flags = {text: flag_value(text) for index in columns for text in set(table.values(index))}
    has_minus_ones = any(map(is_minus_one, flags))
    if False not in flags.values():
        flags |= {text: False for text in flags if is_minus_one(text)}
    # Where a label can be uncertain, an empty cell says that a report does not mention it.
    writes_zeros = (
        any(text and flag is False for text, flag in flags.items()) and not has_minus_ones
    )
    parsed: list[Parsed] = []
    partly_empty = []
    for record in table.records:
        place = f"{table.unit} {record.first_line}"
        cells = [cell_at(record.cells, index) for index in columns]
        values = [flags[text] for text in cells]
        if None in values:
            name, text = names[values.index(None)], cells[values.index(None)]
            if is_minus_one(text):
                parsed.append(((), Reason(ReasonKind.UNCERTAIN, {"name": name, "place": place})))
            elif is_error_value(text):
                parsed.append(((), Reason(ReasonKind.ERROR_VALUE, {"value": text, "place": place})))
            else:
                raise InputError(
                    f'{source.title}, {place}: "{name}" is "{text}". With several label columns, '
                    "each must hold 0 or 1."
                )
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
