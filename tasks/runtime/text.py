"""Reading text in common encodings, writing CSV that is safe to open, and formatting lists."""

import csv
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from pixkiln.model_zoo.atomic import atomic_file
from pixkiln.model_zoo.errors import InputError

ENCODING_REMEDY = "To name its encoding, give --encoding, such as cp1251, cp932 or gbk."
# Among more encodings than these, a guess from a short table is too often wrong.
_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")


def decode(content: bytes, encoding: str | None = None) -> tuple[str, str | None]:
    """The text, and the encoding that was assumed if it is neither given nor Unicode.

    Line endings become newlines, and a DOS end-of-file character is dropped. Raises `UnicodeError`.
    """
    assumed = None
    if not encoding:
        import chardet  # Slow to import.

        found = chardet.detect(content, include_encodings=_ENCODINGS, max_bytes=sys.maxsize)
        encoding = found["encoding"] or "utf-8"
        assumed = encoding if encoding == "Windows-1252" else None
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise UnicodeError(f"line {line} is not {encoding}") from None
    return re.sub(r"\r\n?", "\n", text).removeprefix("\ufeff").rstrip("\x1a"), assumed


def read_text(path: Path) -> str:
    try:
        return decode(path.read_bytes())[0]
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise InputError(f"Cannot read {str(path)!r}: {error}.") from None


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write atomically. A cell that a spreadsheet would run as a formula gets a leading `'`."""
    with (
        atomic_file(path) as draft,
        draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(header)
        writer.writerows(map(_escape_formula, row) for row in rows)


def _escape_formula(cell: object) -> object:
    if isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell):
        return f"'{cell}"
    return cell


def unescape_formula(cell: str) -> str:
    """The cell as it was given to `write_csv`."""
    return cell[1:] if cell and cell == _escape_formula(cell[1:]) else cell


def format_list(names: Iterable[str], limit: int = 5) -> str:
    """The first `limit` names and a count of the rest, as in "a, b and 3 more"."""
    all_names = list(names)
    shown = ", ".join(all_names[:limit])
    if len(all_names) <= limit:
        return shown
    return f"{shown} and {len(all_names) - limit} more"
