"""What is particular to Roboflow's exports: the names of its tables and of its augmented images."""

import re
from collections import defaultdict
from collections.abc import Sequence

from pixkiln.tasks._datasets.manifest import Entry
from pixkiln.tasks._datasets.reasons import NOT_ANNOTATED
from pixkiln.tasks._datasets.sources.records import Row

CLASSES_FILE = "_classes.csv"
"""Every column after the first is a class, whatever its heading."""
_UNLABELLED_COLUMN = "Unlabeled"
_VARIANT = re.compile(r"([^/]+)\.rf\.[0-9A-Za-z]+\.\w+$")


def without_placeholder(row: Row) -> Row:
    """The table has a column for the images that nobody has labelled, which is no class."""
    if _UNLABELLED_COLUMN in row.labels:
        return row._replace(labels=(), problem=NOT_ANNOTATED)
    return row


def photo_in_class(entry: Entry) -> str:
    """Names the photo that this file is a variant of. Empty for a file from elsewhere."""
    photo = _photo(entry)
    return photo and "/".join((*entry.labels, photo))


def _photo(entry: Entry) -> str:
    match = _VARIANT.search(entry.file.name) if ".rf." in entry.file.name else None
    return match[1] if match else ""


def group_variants(images: Sequence[Entry]) -> int:
    """Give the augmented variants of each photo one group. Returns the number of such photos."""
    # Photos of different classes may share a name, such as 1_jpg. Across the user's own splits, one
    # group for them all would leave innocent images out of training.
    by_class = any(entry.split in ("val", "test") for entry in images)
    variants = defaultdict(list)
    for entry in images:
        photo = photo_in_class(entry) if by_class else _photo(entry)
        if photo and not entry.group:
            variants[photo].append(entry)
    # A photo with one file keeps the split that its content gives it.
    groups = {group: entries for group, entries in variants.items() if len(entries) > 1}
    for group, entries in groups.items():
        for entry in entries:
            entry.group = group
    return len(groups)
