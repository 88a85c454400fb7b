"""What a command prints on stdout."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

from cyclopts import Parameter

Json = Annotated[bool, Parameter(help="Print one JSON object on stdout.")]


def show(as_json: bool, record: dict[str, Any], *lines: str) -> None:
    """Print a command's result: `record` if the user gave `--json`, and otherwise `lines`."""
    text = json.dumps(record) if as_json else "\n".join(lines)
    # File and class names may contain characters that stdout's encoding does not have.
    encoding = sys.stdout.encoding or "utf-8"
    printable = text.encode(encoding, "backslashreplace").decode(encoding)
    print(printable, flush=True)


def format_columns(rows: Iterable[Sequence[object]]) -> list[str]:
    """Format rows as lines of text with left-aligned columns."""
    table = [[str(cell) for cell in row] for row in rows]
    widths = [max(len(cell) for cell in column) for column in zip(*table, strict=True)]
    lines = []
    for row in table:
        padded = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        lines.append("  ".join(padded).rstrip())
    return lines
