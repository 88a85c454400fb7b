"""The dataset formats. To add one, write its reader in a new file and add a line to `FORMATS`."""

from collections.abc import Callable
from dataclasses import dataclass

from pixkiln.tasks._datasets.manifest import Entry
from pixkiln.tasks._datasets.sources.folders import read_folder
from pixkiln.tasks._datasets.sources.table import read_table
from pixkiln.tasks._datasets.sources.unpacked import read_unpacked


@dataclass(frozen=True)
class Format:
    read: Callable[[str], list[Entry]]
    """Takes a location, and returns an entry for each file, sorted by name.

    A reader sets the label, and the split and group if the format has them. It marks the entries
    that cannot be used, and decodes no image.
    """
    suffixes: tuple[str, ...] = ()
    """A local or s3:// file that ends in one of these lower-case suffixes has this format."""


FORMATS = {
    "folder": Format(read_folder),
    "unpacked": Format(read_unpacked),
    "table": Format(read_table, suffixes=(".csv", ".tsv", ".txt")),
}


def format_by_suffix(name: str) -> str | None:
    """The key in `FORMATS` for a file with this name, or None if no format has its suffix."""
    for kind, dataset_format in FORMATS.items():
        if name.lower().endswith(dataset_format.suffixes):
            return kind
    return None
