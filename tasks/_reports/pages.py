"""Pages in Markdown, for Prefect and as one HTML file."""

import base64
import html
import re
from collections.abc import Iterable, Sequence

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
table { border-collapse: collapse; margin: 1rem 0; font-variant-numeric: tabular-nums }
th, td { border-bottom: 1px solid #ddd; padding: .3rem .8rem; text-align: left }
td { overflow-wrap: anywhere } img { max-width: 100%; vertical-align: middle }
h1 { font-size: 1.6rem } h2 { font-size: 1.2rem; margin-top: 2rem }
"""


class Markup(str):
    """Markdown of ours. Any other string in a table is text."""


def escape_markdown(value: object) -> str:
    """So that a name is never read as Markdown, HTML or a link.

    By backslashes, since Prefect's UI shows a character reference as it is written.
    """
    if isinstance(value, Markup):
        return value
    readable = re.sub(r"[\n\r]", " ", str(value)).encode(errors="backslashreplace").decode()
    return re.sub(r"[\\`*_\[\]<>&|~#@$]|:(?=//)|(?<=www)\.|^[-+]", r"\\\g<0>", readable)


def picture(title: str, png: bytes) -> Markup:
    return Markup(f"![{title}](data:image/png;base64,{base64.b64encode(png).decode()})")


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [
        header,
        ["---"] * len(header),
        *([escape_markdown(cell) for cell in row] for row in rows),
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def as_html(title: str, blocks: Iterable[str]) -> str:
    """It needs no other file, and may run no script."""
    from markdown_it import MarkdownIt

    body = MarkdownIt("commonmark", {"html": False}).enable("table").render("\n\n".join(blocks))
    policy = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
    return (
        f'<!doctype html>\n<html lang="en"><meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">\n'
        '<meta name="viewport" content="width=device-width">\n'
        f"<title>{html.escape(title)}</title><style>{_STYLE}</style>\n{body}</html>\n"
    )
