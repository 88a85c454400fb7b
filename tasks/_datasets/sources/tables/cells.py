"""What the text in a label cell means: one class, several, a 0 or 1, or no label at all."""

import json
import re
import shlex
from ast import literal_eval
from collections.abc import Collection
from contextlib import suppress

from pixkiln.tasks._datasets.sources.names import label_set
from pixkiln.tasks._datasets.sources.records import LabelFile

_TRUE = re.compile(r"1([.,]0+)?(e\+?0+)?|true|yes|x", re.IGNORECASE)
_FALSE = re.compile(r"0([.,]0+)?(e\+?0+)?|false|no|", re.IGNORECASE)
_ERROR_VALUE = re.compile(r"#(N/A|NV|REF!|VALUE!|NAME\?|DIV/0!|NUM!|NULL!|SPILL!|ERROR!)|<NA>")
_SEPARATORS = "|;, "
_PLURAL_HEADINGS = ("labels", "tags")
_MAX_LIST_LENGTH = 10_000


def flag_value(text: str) -> bool | None:
    """Whether a cell in a class's own column says that it applies. None for any other text."""
    if _TRUE.fullmatch(text):
        return True
    return False if _FALSE.fullmatch(text) else None


def is_error_value(text: str) -> bool:
    """Whether a spreadsheet or pandas wrote this in place of a value."""
    return bool(_ERROR_VALUE.fullmatch(text))


def parse_labels(
    source: LabelFile, heading: str, values: Collection[str]
) -> dict[str, tuple[str, ...]]:
    """The labels that each distinct value of a column stands for."""
    lists = {value: _as_list(value) for value in values}
    texts = [value for value in values if lists[value] is None and not is_error_value(value)]
    separator = source.params.label_separator or _find_separator(source, heading, texts)
    labels = {}
    for value, names in lists.items():
        if is_error_value(value):
            names = []
        elif names is None:
            names = _split(value, separator) if separator else [value]
        labels[value] = label_set(*names)
    return labels


def _as_list(text: str) -> list[str] | None:
    """The items of `["a", "b"]`, of `['a', 'b']` as pandas saves it, or of `{"choices": [...]}`."""
    if not text.startswith(("[", "{")) or len(text) > _MAX_LIST_LENGTH:
        return None
    for parse in (json.loads, literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = parse(text)
            items = value.get("choices") if isinstance(value, dict) else value
            if isinstance(items, list) and all(isinstance(item, str | int) for item in items):
                return [str(item).strip() for item in items]
    return None


def _split(text: str, separator: str) -> list[str]:
    return [part.strip() for part in text.split(separator) if part.strip()]


def _find_separator(source: LabelFile, heading: str, texts: Collection[str]) -> str | None:
    """A class's name may hold a space or a comma, so a doubtful separator only gets a warning."""
    multi_label = source.params.multi_label
    if multi_label is False:
        return None
    for separator in _SEPARATORS:
        example = next((text for text in sorted(texts) if len(_split(text, separator)) > 1), None)
        if example is None:
            continue
        expected = bool(multi_label) or heading in _PLURAL_HEADINGS
        is_reused = _parts_recur(texts, separator)
        if separator == "|":  # In a hierarchy, such as "animal|cat", every label has it.
            is_certain = expected or any("|" not in text for text in texts)
        else:
            is_certain = expected and (is_reused or separator != " ")
        if is_certain:
            source.findings.notes.append(
                f'Labels are separated by "{separator}", as in "{example}".'
            )
            return separator
        if expected or is_reused or separator == "|":
            source.findings.warnings.append(
                f'"{example}" was read as one class. If it is several labels, give '
                f"--label-separator {shlex.quote(separator)}."
            )
            return None
    return None


def _parts_recur(texts: Collection[str], separator: str) -> bool:
    """Whether the cells look like combinations of a few names."""
    combinations = [_split(text, separator) for text in texts]
    alone = {parts[0] for parts in combinations if len(parts) == 1}
    if any(len(parts) > 1 and alone.issuperset(parts) for parts in combinations):
        return True
    return len({part for parts in combinations for part in parts}) < len(combinations)
