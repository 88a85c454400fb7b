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


def group_variants(images: Sequence[Entry]) -> int:
    """Give the augmented variants of each photo one group. Returns the number of such photos."""
    # Photos of different classes may share a name, such as 1_jpg. Across the user's own splits, one
    # group for them all would leave innocent images out of training.
    by_class = any(entry.split in ("val", "test") for entry in images)
    variants = defaultdict(list)
    for entry in images:
        match = _VARIANT.search(entry.file.name) if ".rf." in entry.file.name else None
        if match and not entry.group:
            variants["/".join((*entry.labels, match[1])) if by_class else match[1]].append(entry)
    # A photo with one file keeps the split that its content gives it.
    groups = {group: entries for group, entries in variants.items() if len(entries) > 1}
    for group, entries in groups.items():
        for entry in entries:
            entry.group = group
    return len(groups)
