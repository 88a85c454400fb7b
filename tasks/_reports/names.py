"""Shortening class names. Prefect never wraps a table's cell, so a long one hides the next."""

import unicodedata
from collections.abc import Iterable
from itertools import accumulate

from pixkiln.tasks._models.label_sets import classes_in

MAX_NAME_WIDTH = 30


def display_width(text: str) -> int:
    """The width in Latin letters. A Chinese or Japanese character is as wide as two."""
    return sum(map(_character_width, text))


def shorten(name: str, max_width: int = MAX_NAME_WIDTH) -> str:
    """Cut out the middle, because similar names tend to differ at one of their ends."""
    if display_width(name) <= max_width:
        return name
    end_width = max_width // 3
    start = name[: _count_fitting(name, max_width - end_width - 1)]
    end = name[len(name) - _count_fitting(reversed(name), end_width) :]
    return f"{start}…{end}"


def shown_label(label: str, *, multi_label: bool) -> str:
    """An image's label, or its labels, short enough for a table."""
    return shorten(", ".join(classes_in(label, multi_label=multi_label)) or "(no label)")


def numbered_name(number: int, name: str) -> str:
    """A short name with the class's number, which tells it from others that shorten alike."""
    suffix = f" ({number})"
    return shorten(name, MAX_NAME_WIDTH - len(suffix)) + suffix


def _count_fitting(characters: Iterable[str], max_width: int) -> int:
    return sum(width <= max_width for width in accumulate(map(_character_width, characters)))


def _character_width(character: str) -> int:
    return 2 if unicodedata.east_asian_width(character) in ("W", "F") else 1
