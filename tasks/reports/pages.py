"""The building blocks of a Markdown page, and its conversion to one HTML file.

Class names are shortened, because Prefect never wraps a cell, and a long one hides the next.
"""

import base64
import html
import io
import re
import unicodedata
from collections.abc import Iterable, Sequence
from itertools import accumulate

from PIL import Image

from pixkiln.model_zoo.model.labels import LabelKind

MAX_NAME_WIDTH = 30

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
h1, p, li { overflow-wrap: anywhere } p img { max-width: 100% } img { vertical-align: middle }
table { display: block; overflow-x: auto; border-collapse: collapse; margin: 1rem 0 }
th, td { border-bottom: 1px solid #ddd; padding: .3rem .6rem; text-align: left }
td { white-space: nowrap; font-variant-numeric: tabular-nums }
h1 { font-size: 1.6rem } h2 { font-size: 1.2rem; margin-top: 2rem }
"""
_CONTENT_SECURITY_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"

_PHOTO_SIZE = 128

_LINE_BREAK = re.compile(r"[\n\r]")
_SPECIAL_CHARACTER = re.compile(
    r"[\\`*_\[\]<>&|~#@$]"  # Markdown's and HTML's own characters.
    r"|:(?=//)|(?<=www)\."  # What would turn an address into a link.
    r"|^[-+]"  # What would start a list.
)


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


def shown_label(label: str, kind: LabelKind) -> str:
    """An image's label, or its labels, short enough for a table."""
    return shorten(", ".join(kind.classes_in(label)) or "(no label)")


def numbered_name(number: int, name: str) -> str:
    """A short name with the class's number, which tells it from others that shorten alike."""
    suffix = f" ({number})"
    return shorten(name, MAX_NAME_WIDTH - len(suffix)) + suffix


def _count_fitting(characters: Iterable[str], max_width: int) -> int:
    return sum(width <= max_width for width in accumulate(map(_character_width, characters)))


def _character_width(character: str) -> int:
    return 2 if unicodedata.east_asian_width(character) in ("W", "F") else 1


class Markup(str):
    """Markdown that pixkiln wrote, which is not escaped. Any other string in a table is."""


def escape_markdown(value: object) -> str:
    """Escape text, such as a file name, so that it is never read as Markdown, HTML or a link.

    It uses backslashes, because Prefect's UI does not decode character references like `&lt;`.
    """
    if isinstance(value, Markup):
        return value
    one_line = _LINE_BREAK.sub(" ", str(value))
    valid_utf8 = one_line.encode(errors="backslashreplace").decode()
    return _SPECIAL_CHARACTER.sub(r"\\\g<0>", valid_utf8)


def inline_image(title: str, png: bytes) -> Markup:
    encoded = base64.b64encode(png).decode()
    return Markup(f"![{title}](data:image/png;base64,{encoded})")


def inline_photo(title: str, photo: Image.Image, size: int = _PHOTO_SIZE) -> Markup:
    """A thumbnail, as JPEG, so that a page can hold hundreds."""
    width, height = (max(1, side * size // max(photo.size)) for side in photo.size)
    jpeg = io.BytesIO()
    photo.resize((width, height)).save(jpeg, "JPEG", quality=80)
    encoded = base64.b64encode(jpeg.getvalue()).decode()
    return Markup(f"![{title}](data:image/jpeg;base64,{encoded})")


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """The cells of the rows are escaped, but those of the header are not."""
    lines = [_table_line(header), _table_line("---" for _ in header)]
    for row in rows:
        lines.append(_table_line(map(escape_markdown, row)))
    return "\n".join(lines)


def one_row_table(cells: dict[str, str]) -> str:
    """`cells` maps each column's heading to its value."""
    return table(list(cells), [list(cells.values())])


def bullet_list(items: Iterable[str]) -> str:
    """The items are escaped. Unlike a table's cell, an item wraps, so it suits long text."""
    return "\n".join(f"- {escape_markdown(item)}" for item in items)


def files_by_reason(files: Iterable[tuple[str, object]]) -> list[str]:
    """Each reason as a line, above a list of its files. `files` are pairs of name and reason."""
    names_by_reason: dict[str, list[str]] = {}
    for name, reason in files:
        names_by_reason.setdefault(str(reason).strip(), []).append(name)
    blocks = []
    for reason, names in names_by_reason.items():
        blocks += [f"**{escape_markdown(reason)}**", bullet_list(names)]
    return blocks


def _table_line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def as_html(title: str, blocks: Iterable[str]) -> str:
    """Render a page as HTML that needs no other file, and is not allowed to run scripts."""
    from markdown_it import MarkdownIt  # Slow to import, and needed only at the end of a run.

    renderer = MarkdownIt("commonmark", {"html": False}).enable("table")
    body = renderer.render("\n\n".join(blocks))
    return (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{_CONTENT_SECURITY_POLICY}">\n'
        '<meta name="viewport" content="width=device-width">\n'
        f"<title>{html.escape(title)}</title><style>{_STYLE}</style>\n{body}</html>\n"
    )
