"""What the text in a label cell means: one class, several, a 0 or 1, or no label at all."""

import json
import re
import shlex
from ast import literal_eval
from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import suppress

from pixkiln.tasks.data.formats.records import LabelFile, label_set

_TRUE = re.compile(r"1([.,]0+)?(e\+?0+)?|true|yes|x", re.IGNORECASE)
_FALSE = re.compile(r"0([.,]0+)?(e\+?0+)?|false|no|", re.IGNORECASE)
_MINUS_ONE = re.compile(r"-1([.,]0+)?")
_ERROR_VALUE = re.compile(r"#(N/A|NV|REF!|VALUE!|NAME\?|DIV/0!|NUM!|NULL!|SPILL!|ERROR!)|<NA>")
_ARRAY_ITEM = re.compile(r"""'[^']*'|"[^"]*"|[\d.]+""")
_NUMPY_ARRAY = re.compile(rf"\[\s*(?:{_ARRAY_ITEM.pattern})(?:\s+(?:{_ARRAY_ITEM.pattern}))+\s*\]")
_SCALARS = (str, int, float)
_BITS = {"0", "0.0", "False", "1", "1.0", "True"}
_SEPARATORS = "|;, "
_PLURAL_HEADINGS = ("labels", "tags")
_MAX_LIST_LENGTH = 10_000

Choice = tuple[str, ...]
"""A class, after the classes above it in a taxonomy."""


def flag_value(text: str) -> bool | None:
    """Whether a cell in a class's own column says that it applies. None for any other text."""
    if _TRUE.fullmatch(text):
        return True
    return False if _FALSE.fullmatch(text) else None


def is_minus_one(text: str) -> bool:
    return bool(_MINUS_ONE.fullmatch(text))


def is_error_value(text: str) -> bool:
    """Whether a spreadsheet or pandas wrote this in place of a value."""
    return bool(_ERROR_VALUE.fullmatch(text))


def parse_labels(
    source: LabelFile, heading: str, values: Collection[str], *, are_names: bool = False
) -> dict[str, tuple[str, ...]]:
    """The labels that each distinct value of a column stands for.

    With `are_names`, a tool wrote them from its list of classes, so no text is split.
    """
    choices = {value: _as_choices(value) for value in values}
    name_of = name_choices(choice for each in choices.values() for choice in each or ())
    lists = {
        value: None if each is None else [name_of[choice] for choice in each]
        for value, each in choices.items()
    }
    if not are_names and _are_multi_hot([names for names in lists.values() if names]):
        source.findings.notes.append("Each list has a 0 or 1 per class. Classes count from 0.")
        lists = {value: names and _positions_of_ones(names) for value, names in lists.items()}
    texts = {value for value in values if lists[value] is None and not is_error_value(value)}
    separator = None
    if not are_names:
        separator = source.spec.label_separator or _find_separator(source, heading, texts)
    labels = {}
    for value, names in lists.items():
        if is_error_value(value):
            names = []
        elif names is None:
            names = _split(value, separator) if separator else [value]
        labels[value] = label_set(*names)
    return labels


def choices_in(value: object) -> list[Choice] | None:
    """Of a list of names, or of Label Studio's Choices or Taxonomy. None for any other value."""
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], dict):
        value = value[0]
    is_answer = isinstance(value, dict)
    items = value.get("choices", value.get("taxonomy")) if isinstance(value, dict) else value
    if not isinstance(items, list):
        return None
    paths = [item if is_answer and item and isinstance(item, list) else [item] for item in items]
    if not all(isinstance(name, _SCALARS) for path in paths for name in path):
        return None
    choices = [tuple(str(name).strip() for name in path) for path in paths]
    parents = {choice[:end] for choice in choices for end in range(1, len(choice))}
    return [choice for choice in choices if choice not in parents]


def name_choices(choices: Iterable[Choice]) -> dict[Choice, str]:
    """A class is named without those above it, unless another has the same name."""
    distinct = set(choices)
    counts = Counter(choice[-1] for choice in distinct)
    return {c: c[-1] if counts[c[-1]] == 1 else "/".join(c) for c in distinct}


def stored_path(text: str) -> str:
    """The path in `{"bytes": null, "path": "a.jpg"}`, as the `datasets` library writes an image."""
    value = _parse(text) if text.startswith(("{'bytes'", '{"bytes"')) else None
    return str(value.get("path") or "") if isinstance(value, dict) else text


def _as_choices(text: str) -> list[Choice] | None:
    """The items of `["a", "b"]`, of `['a', 'b']` as pandas saves it, or of `{"choices": [...]}`."""
    if not text.startswith(("[", "{")) or len(text) > _MAX_LIST_LENGTH:
        return None
    if _NUMPY_ARRAY.fullmatch(text):  # It has no commas, so Python would join its strings.
        text = f"[{','.join(_ARRAY_ITEM.findall(text))}]"
    return choices_in(_parse(text))


def _parse(text: str) -> object:
    for parse in (json.loads, literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(text)
    return None


def _are_multi_hot(lists: Collection[list[str]]) -> bool:
    lengths = {len(items) for items in lists}
    return len(lengths) == 1 and lengths != {1} and all(map(_BITS.issuperset, lists))


def _positions_of_ones(bits: list[str]) -> list[str]:
    return [str(position) for position, bit in enumerate(bits) if flag_value(bit)]


def _split(text: str, separator: str) -> list[str]:
    return [part.strip() for part in text.split(separator) if part.strip()]


def _find_separator(source: LabelFile, heading: str, texts: Collection[str]) -> str | None:
    """A class's name may hold a space or a comma, so a doubtful separator only gets a warning."""
    multi_label = source.spec.multi_label
    if multi_label is False:
        return None
    for separator in _SEPARATORS:
        example = next((text for text in sorted(texts) if len(_split(text, separator)) > 1), None)
        if example is None:
            continue
        expected = bool(multi_label) or heading in _PLURAL_HEADINGS
        is_reused = _parts_recur(texts, separator)
        if _joins_classes(texts, separator, source.multi_label_classes):
            is_certain = True
        elif separator == "|":  # In a hierarchy, such as "animal|cat", every label has it.
            is_certain = expected or any("|" not in text for text in texts)
        elif separator == " ":
            is_certain = expected and is_reused
        else:
            is_likely = is_reused or _a_part_stands_alone(texts, separator)
            is_certain = bool(multi_label) or (expected and is_likely)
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


def _joins_classes(texts: Collection[str], separator: str, classes: frozenset[str]) -> bool:
    """Whether a cell combines known classes, none of which has the separator in its name."""
    if any(separator in name for name in classes):
        return False
    combinations = (_split(text, separator) for text in texts)
    return any(len(parts) > 1 and classes.issuperset(parts) for parts in combinations)


def _a_part_stands_alone(texts: Collection[str], separator: str) -> bool:
    combinations = (_split(text, separator) for text in texts)
    return any(part in texts for parts in combinations if len(parts) > 1 for part in parts)


def _parts_recur(texts: Collection[str], separator: str) -> bool:
    """Whether the cells look like combinations of a few names."""
    combinations = [_split(text, separator) for text in texts]
    alone = {parts[0] for parts in combinations if len(parts) == 1}
    if any(len(parts) > 1 and alone.issuperset(parts) for parts in combinations):
        return True
    return len({part for parts in combinations for part in parts}) < len(combinations)
