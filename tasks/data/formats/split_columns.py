"""Finding the column that holds a table's splits, and asking where one only may hold them.

It is known by its values, such as "train" and "test", or by a heading such as is_valid above true
and false. The `split_column` parameter answers the question about any other.
"""

import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

from pixkiln.model_zoo.errors import InputError, suggest
from pixkiln.tasks.data.formats.cells import flag_value
from pixkiln.tasks.data.formats.columns import Table, find_column, plain
from pixkiln.tasks.data.formats.records import ALL_SPLIT_NAMES, NO_SPLIT, LabelFile, split_named
from pixkiln.tasks.data.manifest import SPLITS
from pixkiln.tasks.runtime.text import format_list

NO_COLUMN = "none"
"""The value of `split_column` which says that no column holds the split."""

# All headings are as `plain` spells them.
_NAMES = "|".join(ALL_SPLIT_NAMES)
_FLAG_HEADING = re.compile(
    rf"(?P<verb>(is|used?)?(in|for|as)?)(?P<name>{_NAMES})"
    r"(set|split|fold|images?|img|data|sample|example|row|flag|only)*"
)
_SPLIT_HEADING = re.compile(
    rf"(data(set)?|official|({_NAMES})+)?(split|partition)s?(id|name|type|[0-9]+)?"
    rf"|(k|cv|strat(ified)?k?|group(k)?)?folds?(id|idx|index|no|num(ber)?|[0-9]+)?"
    rf"|({_NAMES})((or|vs)?({_NAMES}))+|mluse"
)
_SET_HEADING = re.compile(r"(data|image)?(sub)?set(id|name|type)?")
_ROLE_HEADINGS = ("phase", "usage", "use", "purpose")
_EVERYDAY_WORDS = ("valid", "val", "dev", "eval", "evaluation")
"""Alone above a column of flags, these may as well mean usable, a value, or something else."""
_CLASS_WORDS = ("train", "training", "test", "testing")
_UNASSIGNED = ("", "unassigned", "none", "nan", "null", "na", "n/a", "<na>", "#n/a", "-")
_LETTER_FLAGS = {"t": True, "y": True, "f": False, "n": False}
_NUMBER = re.compile(r"(-?\d+)([.,]0+)?")
_MAX_PARTS = 20
_SAMPLE_ROWS = 200


@dataclass(frozen=True)
class TableSplits:
    splits: Sequence[str]
    """The split of each record. It is empty where the table gives none."""
    columns: Sequence[int] = ()
    """The columns that they come from."""
    never_labels: Collection[int] = ()
    """These columns, and any others that look as if they held a split."""
    is_train_implied: bool = False
    """Whether "train" only says that this column does not hold the image out."""


def read_splits(
    source: LabelFile, table: Table, taken: Collection[int], *, has_labels: bool
) -> TableSplits:
    """`taken` has the path column, and the label columns if they are known.

    Without `has_labels`, the table may have a column for each class.
    """
    likely = [i for i in range(len(table.header)) if i not in taken and _may_hold_splits(table, i)]
    answer = (source.spec.split_column or "").strip()
    if answer.lower() == NO_COLUMN and find_column(table.header, answer) is None:
        # Among a column for each class, "train" is the vehicle.
        never_labels = [i for i in likely if plain(table.header[i]) not in _CLASS_WORDS]
        return TableSplits([""] * len(table.records), (), never_labels)

    index, held_out = _parse_answer(table, answer)
    if index is not None:
        source.findings.has_split_column = True
        if held_out:
            splits: Sequence[str] = _by_answer(source, table, index, held_out)
            return TableSplits(splits, [index], [index, *likely], is_train_implied=True)
        if not _holds_flags(table, index):
            return TableSplits(_by_names(source, table, index), [index], [index, *likely])
        likely = list(dict.fromkeys([index, *likely]))
        certain, doubtful = ([index], []) if _flag_split(table, index) else ([], [index])
    else:
        certain = [i for i in likely if _is_certain(table, i, has_labels)]
        doubtful = [i for i in likely if i not in certain and _is_doubtful(table, i)]

    flags = [i for i in certain if _holds_flags(table, i)]
    named = [i for i in certain if i not in flags]
    usual = [i for i in named if plain(table.header[i]) == "split"]
    readings = {tuple(_by_names(source, table, i)): i for i in usual[:1] or named}
    if len(readings) == 1:
        ((splits, index),) = readings.items()
        return TableSplits(splits, [index], likely)
    kinds = [_flag_split(table, i) for i in flags]
    if flags and not readings and len(set(kinds)) == len(kinds):
        return TableSplits(_by_flags(table, flags), flags, likely, kinds == ["val"])
    if certain or doubtful:
        source.findings.questions.append(_question(source, table, certain or doubtful))
    return TableSplits([""] * len(table.records), (), likely)


def _may_hold_splits(table: Table, index: int) -> bool:
    heading = plain(table.header[index])
    if _SPLIT_HEADING.fullmatch(heading):
        return True
    if _FLAG_HEADING.fullmatch(heading) and (
        heading.startswith("is") or _holds_flags(table, index)
    ):
        return True
    if _SET_HEADING.fullmatch(heading) or heading in _ROLE_HEADINGS:
        values = _values(table, index)
        if _holds_flags(table, index) or any(map(split_named, islice(values, _SAMPLE_ROWS))):
            return True
        is_numbered = len(values) <= _MAX_PARTS and all(map(_NUMBER.fullmatch, values))
        return is_numbered and heading not in _ROLE_HEADINGS
    # Under any other heading, or none, it takes the names of two splits.
    sample = set(table.values(index, _SAMPLE_ROWS))
    if not all(split_named(text) or text.lower() in _UNASSIGNED for text in sample):
        return False
    values = _values(table, index)
    splits = {split_named(text) for text in values} if len(values) <= _MAX_PARTS else set()
    return "train" in splits and len(splits) > 1 and "" not in splits


def _is_certain(table: Table, index: int, has_labels: bool) -> bool:
    """Whether a column that may hold the split plainly does."""
    heading = plain(table.header[index])
    values = _values(table, index)
    if not values:
        return False
    match = _FLAG_HEADING.fullmatch(heading)
    if not _holds_flags(table, index):
        # Under the usual heading, a value that is no split is a slip, to report with its line.
        is_usual = heading == "split" and any(map(str.isalpha, values))
        return is_usual or all(map(split_named, values))
    if not match or heading in _EVERYDAY_WORDS or (heading in _CLASS_WORDS and not has_labels):
        return False
    # Hardly anyone validates on most of their images, but most images are usable.
    marked = sum(bool(_flag(text)) for text in table.values(index))
    return heading != "isvalid" or marked * 2 <= len(table.records)


def _is_doubtful(table: Table, index: int) -> bool:
    """A column with a single value divides nothing, unless it says that all rows are held out."""
    values = {_comparable(text) for text in table.values(index)}
    return len(values) > 1 or (plain(table.header[index]) == "isvalid" and values == {"1"})


def _values(table: Table, index: int) -> set[str]:
    return {text for text in set(table.values(index)) if text.lower() not in _UNASSIGNED}


def _flag(text: str) -> bool | None:
    if text.lower() in _UNASSIGNED:
        return False
    return _LETTER_FLAGS.get(text.lower(), flag_value(text))


def _holds_flags(table: Table, index: int) -> bool:
    return all(_flag(text) is not None for text in _values(table, index))


def _flag_split(table: Table, index: int) -> str:
    """The split of the rows that are true in this column. Empty if its heading does not say."""
    match = _FLAG_HEADING.fullmatch(plain(table.header[index]))
    return ALL_SPLIT_NAMES[match["name"]] if match else ""


def _by_flags(table: Table, columns: Sequence[int]) -> list[str]:
    """A row is in the most held-out split that is true of it, or else in one without a column."""
    by_split = {_flag_split(table, index): index for index in columns}
    rest = next((split for split in ("train", "test", "val") if split not in by_split), NO_SPLIT)
    splits = [rest] * len(table.records)
    if "train" in by_split:
        texts = table.values(by_split["train"])
        if any(text and not _flag(text) for text in set(texts)):  # Then empty is not false.
            splits = [rest if text else "" for text in texts]
    for split in SPLITS:
        if split in by_split:
            texts = table.values(by_split[split])
            true = set(filter(_flag, set(texts)))
            splits = [split if t in true else old for t, old in zip(texts, splits, strict=True)]
    return splits


def _by_names(source: LabelFile, table: Table, index: int) -> list[str]:
    texts = table.values(index)
    splits = {text: split_named(text) for text in set(texts)}
    for record, text in zip(table.records, texts, strict=True):
        if not splits[text] and text.lower() not in _UNASSIGNED:
            raise InputError(
                f'{source.title}, {table.unit} {record.first_line}: "{text}" is not a split.'
                f"{suggest(text, SPLITS)} Correct it, or give {_flag_for(table, index, 'VALUE')} "
                f"with the value of the test images, or --split-column {NO_COLUMN}."
            )
    return [splits[text] for text in texts]


def _parse_answer(table: Table, answer: str) -> tuple[int | None, dict[str, str]]:
    """The column of `COLUMN` or `COLUMN=VALUE,val:VALUE`, and the split of each value."""
    if not answer:
        return None, {}
    if "=" not in answer or answer in table.header:
        return find_column(table.header, answer), {}
    name, _, values = answer.partition("=")
    held_out = {}
    for item in filter(str.strip, values.split(",")):
        prefix, colon, rest = item.partition(":")
        split = split_named(prefix.strip()) if colon else ""
        held_out[(rest if split else item).strip()] = split or "test"
    return find_column(table.header, name.strip()), held_out


def _by_answer(
    source: LabelFile, table: Table, index: int, held_out: Mapping[str, str]
) -> list[str]:
    texts = table.values(index)
    forms = {text: _comparable(text) for text in set(texts)}
    wanted = {_comparable(value): split for value, split in held_out.items()}
    absent = [value for value in held_out if _comparable(value) not in forms.values()]
    if absent and len(forms) > 1 and not source.is_extra:  # New rows may lack a fold.
        source.findings.questions.append(
            f'{source.title} has no "{absent[0]}" in {table.name(index)}, only '
            f"{format_list(sorted(filter(None, forms)), 10)}. Give --split-column one of those."
        )
    splits = {
        text: wanted.get(form) or split_named(text) or "train" for text, form in forms.items()
    }
    return [splits[text] for text in texts]


def _comparable(text: str) -> str:
    """One spelling for 1, 1.0 and True, since tools save each in their own way."""
    number = _NUMBER.fullmatch(text)
    if number:
        return number[1].lstrip("0") or "0"
    return {"true": "1", "false": "0"}.get(text.lower(), text.lower())


def _question(source: LabelFile, table: Table, columns: Sequence[int]) -> str:
    index = columns[0]
    values = sorted(_values(table, index))
    is_flag = _holds_flags(table, index)
    if is_flag and _flag_split(table, index):
        split = {"train": "training", "val": "validation", "test": "test"}[
            _flag_split(table, index)
        ]
        answer = f"If it marks the {split} images, give {_flag_for(table, index)}."
    elif all(map(split_named, values)):
        answer = f"Name the one that does, as in {_flag_for(table, index)}."
    else:
        example = next((text for text in values if split_named(text) == "test"), None)
        example = example or (
            min(values, key=table.values(index).count) if len(values) == 2 else values[0]
        )
        answer = (
            f"If so, name the value of the test images, as in {_flag_for(table, index, example)}."
        )
    taken = ""
    if source.is_extra and source.spec.split_column:
        taken = " If another table needs that flag, delete this column or fill it with split names."
    return (
        f"Does {format_list(map(table.name, columns))} in {source.title} hold the split? The "
        f"values of {table.name(index)} are {format_list(values)}. {answer} If not, give "
        f"--split-column {NO_COLUMN}.{taken}"
    )


def _flag_for(table: Table, index: int, value: str = "") -> str:
    heading = table.header[index].strip()
    is_usable = heading and "=" not in heading and find_column(table.header, heading) == index
    name = heading if is_usable else str(index + 1)
    return f"--split-column {shlex.quote(f'{name}={value}' if value else name)}"
