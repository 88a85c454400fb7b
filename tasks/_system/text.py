"""Reading text in common encodings, writing CSV that is safe to open, and formatting lists."""

import codecs
import csv
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from pixkiln.model_zoo._atomic import atomic_file
from pixkiln.model_zoo._errors import InputError

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")


def decode(content: bytes) -> str:
    """Decode UTF-8 or UTF-16, with or without a byte-order mark, or else Windows-1252.

    Line endings become newlines, and a DOS end-of-file character is dropped.
    """
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = content.decode("utf-16", errors="replace")
    elif b"\0" in content[:2]:
        encoding = "utf-16-be" if content[0] == 0 else "utf-16-le"
        text = content.decode(encoding, errors="replace")
    else:
        try:
            text = content.decode("utf-8-sig")
        except UnicodeDecodeError:
            text = content.decode("cp1252", errors="replace")
    return re.sub(r"\r\n?", "\n", text).rstrip("\x1a")


def read_text(path: Path) -> str:
    try:
        return decode(path.read_bytes())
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


def format_list(names: Iterable[str], limit: int = 5) -> str:
    """The first `limit` names and a count of the rest, as in "a, b and 3 more"."""
    all_names = list(names)
    shown = ", ".join(all_names[:limit])
    if len(all_names) <= limit:
        return shown
    return f"{shown} and {len(all_names) - limit} more"
