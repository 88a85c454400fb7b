"""Test images that have a near-duplicate in training, which inflates the scores."""

from collections.abc import Set
from itertools import compress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pixkiln.tasks._datasets import near_duplicates, prepared
from pixkiln.tasks._datasets.manifest import SPLITS
from pixkiln.tasks._datasets.prepared import Dataset
from pixkiln.tasks._system.home import cached_folder, fingerprint
from pixkiln.tasks._system.text import format_list

_GROUPS_FILE = "groups.npy"


def near_duplicates_of(seen: Set[bytes], data: Dataset) -> set[bytes]:
    """The digests of the dataset's other images that are near-duplicates of those in `seen`."""
    digests = prepared.split_digests(data, *SPLITS)
    is_seen = np.array([digest in seen for digest in digests], bool)
    if not is_seen.any():
        return set()
    groups = _groups(data)
    return set(compress(digests, np.isin(groups, groups[is_seen]) & ~is_seen))


def leakage_warning(data: Dataset) -> str | None:
    training = set(prepared.split_digests(data, "train", "val"))
    leaked = near_duplicates_of(training, data)
    if not leaked:
        return None
    entries = prepared.used_entries(data)
    names = format_list(entry.file.name for entry in entries if entry.digest in leaked)
    return (
        f"{len(leaked):,} of the {data.counts['test']:,} test images have a near-duplicate in "
        f"training, which inflates the scores: {names}. To see them, run pixkiln review."
    )


def _groups(data: Dataset) -> NDArray[np.int64]:
    def fill(folder: Path) -> None:
        images = prepared.split_images(data, *SPLITS)
        np.save(folder / _GROUPS_FILE, near_duplicates.near_duplicate_groups(images, data.side))

    key = fingerprint(data.digest, data.preprocessing.decoding, data.side, near_duplicates.VERSION)
    groups: NDArray[np.int64] = np.load(cached_folder("duplicates", key, fill) / _GROUPS_FILE)
    return groups
